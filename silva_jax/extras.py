"""The libraries that only an extra installs. Import them from here, never directly.

Each is imported at its first attribute access, so every module of the package imports on a base
install, and only the call that needs a missing library fails.
"""

import importlib
from typing import TYPE_CHECKING, Any


class MissingExtraError(ModuleNotFoundError):
    """An optional library is not installed. The message names the extra that installs it."""


class OptionalModule:
    """A proxy for the module `module_name`, which the extra `extra_name` installs."""

    def __init__(self, module_name: str, extra_name: str):
        self._module_name, self._extra_name = module_name, extra_name

    def __getattr__(self, attribute: str) -> Any:
        # Introspection by doctest, copy or pickle must not trigger the import.
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        package = self._module_name.partition(".")[0]
        try:
            importlib.import_module(package)
        except ModuleNotFoundError as error:
            if error.name != package:
                raise
            raise MissingExtraError(
                f"No module named {package!r}. Install the {self._extra_name} extra: in a checkout "
                f'of silva_jax, run pip install ".[{self._extra_name}]"',
                name=package,
            ) from None
        return getattr(importlib.import_module(self._module_name), attribute)


ase_io = OptionalModule("ase.io", "chemistry")
charset_normalizer = OptionalModule("charset_normalizer", "tables")
clevercsv = OptionalModule("clevercsv", "tables")
h5py = OptionalModule("h5py", "hdf5")
pymatting = OptionalModule("pymatting", "matting")
pyscf = OptionalModule("pyscf", "chemistry")
python_calamine = OptionalModule("python_calamine", "tables")
if TYPE_CHECKING:  # Annotations name its classes.
    import pandas as pandas
else:
    pandas = OptionalModule("pandas", "tables")
