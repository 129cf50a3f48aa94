"""Train a graph equilibrium on Cora or Citeseer: public split, five seeds.

    python examples/cora.py [cora|citeseer]

The state solves `z = S(x) + 0.85 A tanh(z)`, where `A` is the normalised adjacency. Each seed's
epoch is chosen on validation nodes, and test nodes are scored once, at the end.
"""

import argparse
import dataclasses

from jax.experimental.sparse import BCOO
from sklearn.preprocessing import normalize

import silva_jax as sj

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("dataset", nargs="?", choices=("cora", "citeseer"), default="cora")
parser.add_argument("--seeds", type=int, default=5)
options = parser.parse_args()

data = sj.load_dataset(options.dataset)
graph = sj.make_graph(BCOO.fromdense(normalize(data.x, "l1")), data.edge_index)
nodes = sj.NodeExamples(graph, data.y)


def build(key):
    return sj.SILVAGraphNetwork(
        in_dim=data.x.shape[1],
        hidden_dims=64,
        out_dim=data.num_classes,
        local_kwargs={"normalization": "symmetric", "learned": False},
        global_term="none",
        output_activation="identity",
        contraction=0.85,
        dropout=0.3,
        input_dropout=0.8,
        key=key,
    )


task = sj.TrainingTask(
    build,
    sj.Splits(*map(nodes.subset, (data.train, data.validation, data.test))),
    sj.TrainConfig(epochs=300, learning_rate=0.01, weight_decay=0.002),
    dataclasses.replace(sj.CLASSIFICATION, regularizer=sj.Consistency(1.0)),
)
report = sj.run_silva_evidence(
    "silva_graph", options.dataset, task, range(options.seeds), data_receipt=data.receipt
)
for trial in report.trials:
    print(
        f"seed {trial.seed}: test accuracy {trial.metrics['accuracy']:.1%} at epoch "
        f"{trial.best_epoch}, converged {trial.converged}, worst residual {trial.residual:.1e}, "
        f"{task.config.epochs / trial.run_seconds:.0f} epochs/s"
    )
print(f"mean test accuracy {report.metrics['accuracy'].mean:.2%}")
