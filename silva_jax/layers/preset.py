"""The graph network of the SILVA paper, as published.

Each layer is `z = LayerNorm(ReLU(S(x) + L(tanh z) + G(tanh z)))`, with unbounded weights and
attention that follows the state. Nothing makes it converge, and it is run for a fixed budget of
damped steps. So its gradient is that of those steps, and its result says how far from a root it is.
"""

from collections.abc import Sequence
from typing import Any, Literal

from jaxtyping import PRNGKeyArray

from silva_jax.arguments import check_choice, check_count
from silva_jax.graph.local import GraphAttentionLocal, GraphLocal, Repeated
from silva_jax.layers.network import SILVAGraphNetwork
from silva_jax.solvers.config import SolverConfig

GraphMode = Literal["GAT", "gat", "graph_attention", "mean", "graph", "none"]
AttentionMode = Literal["simple", "static", "mean", "topk", "none"]


class SILVAGraphPresetNetwork(SILVAGraphNetwork):
    """One layer per entry of `stack_alphas`, linked by tanh.

    Args:
        graph_mode: The local branch: attention (`"GAT"`), the neighbours' `"mean"`, or `"none"`.
        attention_mode: The global branch: the gated mean (`"simple"`), the plain one (`"static"`),
            `"topk"` attention, or `"none"`.
        num_heads: For attention; by default 4.
        k_neighbors: For `"topk"`; by default 16.
        local_depth: How many times the local branch is applied, with the same weights.
        stack_alphas: Each layer's damping; by default 0.5 and 0.2.
        max_iter: Each layer's steps; by default 15.
        config: A `SolverConfig` for each layer, as a list, in place of those two.
        options: `task`, `pooling`, `head_hidden_dims`, `dropout` and so on, as for the network.
    """

    def __init__(
        self,
        in_dim: int,
        hidden_dim: int | Sequence[int],
        out_dim: int,
        *,
        graph_mode: GraphMode = "GAT",
        attention_mode: AttentionMode = "simple",
        num_heads: int | None = None,
        k_neighbors: int | None = None,
        local_depth: int = 1,
        stack_alphas: Sequence[float] | None = None,
        max_iter: int | None = None,
        config: Sequence[SolverConfig] | None = None,
        key: PRNGKeyArray,
        **options: Any,
    ):
        check_choice("graph_mode", graph_mode, GraphMode)
        check_choice("attention_mode", attention_mode, AttentionMode)
        attends = graph_mode in ("GAT", "gat", "graph_attention")
        ignored = {
            "num_heads": num_heads is not None and not attends,
            "k_neighbors": k_neighbors is not None and attention_mode != "topk",
            "local_depth": check_count("local_depth", local_depth) > 1 and graph_mode == "none",
            "stack_alphas and max_iter": config is not None
            and (stack_alphas, max_iter) != (None, None),
        }
        if names := [name for name, is_ignored in ignored.items() if is_ignored]:
            raise ValueError(f"These settings would ignore {', '.join(names)}.")
        if config is None:
            steps = 15 if max_iter is None else max_iter
            config = [
                SolverConfig(solver="picard", alpha=alpha, max_iter=steps, backward_mode="unrolled")
                for alpha in ((0.5, 0.2) if stack_alphas is None else stack_alphas)
            ]
        if isinstance(config, SolverConfig):
            raise TypeError("config must be a list, with one SolverConfig per layer.")

        def local(dim: int, *, key: PRNGKeyArray) -> Any:
            heads = 4 if num_heads is None else num_heads
            hop = (
                GraphAttentionLocal(dim, heads, dynamic=True, key=key)
                if attends
                else GraphLocal(dim, key=key)
            )
            return hop if local_depth == 1 else Repeated(hop, local_depth)

        global_kwargs: dict[str, Any] = (
            {"dynamic": True} if attention_mode in ("simple", "topk") else {}
        )
        super().__init__(
            in_dim,
            hidden_dim if isinstance(hidden_dim, Sequence) else [hidden_dim] * len(config),
            out_dim,
            local="none" if graph_mode == "none" else local,
            global_term=attention_mode,
            global_kwargs=global_kwargs | ({} if k_neighbors is None else {"k": k_neighbors}),
            output_activation="relu",
            normalize=True,
            contraction=None,
            link="tanh",
            config=list(config),
            key=key,
            **options,
        )
