"""The models of `models.py` in PyTorch, with its fused kernels, for the PyTorch peers."""

import dataclasses
from collections.abc import Callable

import torch
import torch.nn.functional as F

from benchmarks import models
from benchmarks.steps import Step
from benchmarks.timing import finish_torch


@dataclasses.dataclass
class Problem:
    """One step's fixed-point problem. `transition` reads only `weights` and `context`."""

    context: torch.Tensor
    weights: list[torch.Tensor]
    transition: Callable
    compute_loss: Callable
    to_jax_layout: Callable = lambda z: z


class _SymmetricProduct(torch.autograd.Function):
    """Avoids a sparse transposition in every backward step."""

    @staticmethod
    def forward(ctx, matrix, y):
        ctx.matrix = matrix
        return matrix @ y

    @staticmethod
    def backward(ctx, cotangent):
        return None, ctx.matrix @ cotangent


def _make_tanh_problem(params, batch, matrix=None):
    """For the dense and graph models, random or trained."""
    K, context = params["K"], batch["x"] @ params["U"]
    if "bias" in params:
        context = context + params["bias"]

    def transition(z):
        y = z @ K if matrix is None else _SymmetricProduct.apply(matrix, z @ K)
        return torch.tanh(y + context)

    def compute_loss(z):
        if "readout" not in params:
            return ((z - batch["target"]) ** 2).sum() / 2
        features = z[batch["labelled"]] if "labelled" in batch else z
        return F.cross_entropy(features @ params["readout"], batch["target"])

    return Problem(context, [K], transition, compute_loss)


def _make_convolution_problem(params, batch):
    K, context = params["K"], torch.einsum("bihw,io->bohw", batch["x"], params["U"]).contiguous()
    return Problem(
        context,
        [K],
        lambda z: torch.tanh(F.conv2d(z, K, padding=1) + context),
        lambda z: ((z - batch["target"]) ** 2).sum() / 2,
    )


def _make_denoiser_problem(params, batch):
    """The state has the faster layout: channels-first with cuDNN, and channels-last on the CPU."""
    is_channels_first = batch["x"].is_cuda
    memory_format = torch.contiguous_format if is_channels_first else torch.channels_last
    K, U = (params[k].permute(3, 2, 0, 1).contiguous(memory_format=memory_format) for k in "KU")

    def convolve(images, kernel, bias=None):
        if is_channels_first:
            return F.conv2d(images, kernel, bias, padding=1)
        return F.conv2d(images.permute(0, 3, 1, 2), kernel, bias, padding=1).permute(0, 2, 3, 1)

    def to_jax_layout(z):
        return z.permute(0, 2, 3, 1) if is_channels_first else z

    x = batch["x"].permute(0, 3, 1, 2) if is_channels_first else batch["x"]
    context = convolve(x, U, params["bias"]).contiguous()
    return Problem(
        context,
        [K],
        lambda z: torch.tanh(convolve(z, K) + context),
        lambda z: F.mse_loss(to_jax_layout(z) @ params["readout"], batch["target"]),
        to_jax_layout,
    )


def _make_transformer_problem(params, batch):
    context = F.embedding(batch["x"], params["embedding"]) + params["position"]
    weights = [params[name] for name in ("qkv", "projection", "expand", "contract")]
    qkv, projection, expand, contract = weights

    def transition(z):
        injected = z + context
        heads = (injected @ qkv).view(*z.shape[:2], 3, -1, models.HEAD_WIDTH)
        attended = F.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4), is_causal=True)
        attended = attended.transpose(1, 2).reshape(z.shape)
        hidden = F.layer_norm(injected + attended @ projection, z.shape[-1:])
        expanded = F.gelu(hidden @ expand, approximate="tanh")
        return F.layer_norm(hidden + expanded @ contract, z.shape[-1:])

    def compute_loss(z):
        return F.cross_entropy((z @ params["readout"]).flatten(0, 1), batch["target"].flatten())

    return Problem(context, weights, transition, compute_loss)


def make_step_factory(workload: models.Workload) -> Callable[[Callable], Step]:
    """A function from `solve(problem, z0)`, which returns the root, to the step."""
    params = {k: torch.tensor(x, requires_grad=True) for k, x in workload.params.items()}
    batch = {
        name: torch.tensor(x, dtype=torch.long if x.dtype.kind == "i" else None)
        for name, x in workload.batch.items()
    }
    arguments = [params, batch]
    match workload.model:
        case models.Transformer():
            make_problem = _make_transformer_problem
        case models.Denoiser():
            make_problem = _make_denoiser_problem
        case models.RandomConvolution():
            make_problem = _make_convolution_problem
        case models.RandomGraph(adjacency):
            edges, weights = torch.tensor(adjacency.edges).long(), torch.tensor(adjacency.weights)
            arguments.append(torch.sparse_coo_tensor(edges, weights).coalesce().to_sparse_csr())
            make_problem = _make_tanh_problem
        case _:
            make_problem = _make_tanh_problem

    def run(solve):
        problem = make_problem(*arguments)
        z = solve(problem, torch.zeros_like(problem.context))
        loss = problem.compute_loss(z)
        gradients = dict(zip(params, torch.autograd.grad(loss, [*params.values()]), strict=True))
        finish_torch()
        return problem.to_jax_layout(z.detach()), gradients, loss.detach()

    return lambda solve: Step(lambda: run(solve))
