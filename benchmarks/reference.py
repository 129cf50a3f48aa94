"""A training step in silva-networks, at its fastest accurate settings."""

import contextlib
import math
import time

import silva_networks
import torch

from benchmarks.timing import ACCURACY, LEARNING_RATE, finish_torch, interleaved_ms

# Its forward methods, each with its backward one or with unrolled gradients.
_METHODS = [("picard", None), ("picard", "picard"), ("picard", "gmres"), ("anderson", "gmres")]
_TOLERANCES = (0.3, 0.1, 3e-2, 1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 1e-6)
_MOST_STEPS = 200
_CLOSE = 1.3


def training_step(case, settings):
    model, inputs = _model(case, settings), _tensors(case, torch.float32)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)

    def step():
        optimizer.zero_grad()
        ((_output(case, model, inputs) - 0.5) ** 2).mean().backward()
        optimizer.step()
        finish_torch()

    return step


def has_root(case) -> bool:
    """Whether its plain steps settle."""
    return _agree(_exact(case, _MOST_STEPS * 3 // 4), _exact(case, _MOST_STEPS))


def fastest_accurate(case) -> list[dict]:
    """The quickest settings that are within `ACCURACY` of its own float64 answer."""
    exact, passing, best = _exact(case, _MOST_STEPS), [], math.inf
    for method in _METHODS:
        for tol in _TOLERANCES:
            began = time.perf_counter()
            try:
                found = _answer(case, settings := _settings(method, tol), torch.float32)
            except RuntimeError:  # Some of its implicit backward passes crash.
                break
            taken = time.perf_counter() - began
            if accurate := _agree(found, exact):
                passing, best = [*passing, settings], min(best, taken)
            if accurate or taken > 2 * best + 0.1:
                break
    return _fastest(case, passing)


def _exact(case, steps):
    # The Bayesian model draws other noise in float64.
    is_random = isinstance(_model(case, {}), silva_networks.SILVABayesianDEQ)
    dtype = torch.float32 if is_random else torch.float64
    return _answer(case, _settings(_METHODS[0], 1e-7, steps), dtype)


def fastest_budget(case, steps: int) -> list[dict]:
    """The quicker gradient for a fixed number of plain steps."""
    options = [_settings(method, 1e-30, steps) for method in _METHODS[:2]]
    return _fastest(case, options)


def _fastest(case, options):
    steps = {}
    for index, settings in enumerate(options):
        with contextlib.suppress(RuntimeError):
            (step := training_step(case, settings))()
            steps[index] = step
    times = interleaved_ms(steps, rounds=2)
    # Close rivals all stay, so that noise here cannot cost the reference its best.
    close = [index for index in times if times[index] < _CLOSE * min(times.values())]
    return [options[index] for index in sorted(close, key=times.get)[:3]]


def _settings(method, tol, steps=_MOST_STEPS):
    settings = {"solver": method[0], "tol": tol, "max_iter": steps, "stop_mode": "relative"}
    if method[1]:
        settings |= {"backward_mode": "implicit", "backward_solver": method[1]}
        settings |= {"backward_tol": tol, "backward_stop_mode": "relative"}
        settings |= {"backward_max_iter": steps}
    return settings


def _model(case, settings):
    torch.manual_seed(0)
    config = {"config": silva_networks.SolverConfig(**settings)} if settings else {}
    return case.theirs(silva_networks, **config)


def _tensors(case, dtype):
    return [torch.tensor(x, dtype=dtype if x.dtype.kind == "f" else None) for x in case.inputs]


def _output(case, model, inputs):
    first = len(inputs) - len(case.keywords)
    result = model(*inputs[:first], **dict(zip(case.keywords, inputs[first:], strict=True)))
    return getattr(result, "output", getattr(result, "euler_residual", result))


def _answer(case, settings, dtype):
    model = _model(case, settings).to(dtype)
    torch.manual_seed(1)
    output = _output(case, model, _tensors(case, dtype))
    loss = ((output - 0.5) ** 2).mean()
    gradient = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
    return output.detach(), torch.cat([g.ravel() for g in gradient if g is not None])


def _agree(found, exact) -> bool:
    return all((a - b).norm() <= ACCURACY * b.norm() for a, b in zip(found, exact, strict=True))
