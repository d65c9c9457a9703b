"""TensorFlow's and Keras's metrics, which keep their totals in variables."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from estimator_api.tf.graph import tf
from wafer_model.errors import Error


@dataclass
class GraphMetrics:
    """`running` and `means` go by the names of a step's outputs."""

    running: dict[str, Any] = field(default_factory=dict)
    means: dict[str, Any] = field(default_factory=dict)
    updates: list[Any] = field(default_factory=list)
    # Those of Keras metrics. Their writes are in the graph, and nothing depends on them.
    variables: set[str] = field(default_factory=set)


def read_metrics(metrics: Mapping[str, Any]) -> GraphMetrics:
    found = GraphMetrics()
    for name, metric in metrics.items():
        if hasattr(metric, "result"):
            found.running[f"metric/{name}/running"] = tf.convert_to_tensor(metric.result())
            handles = [v if isinstance(v, tf.Variable) else v.value for v in metric.variables]
            found.variables |= {handle.op.name for handle in handles}
        elif isinstance(metric, tuple | list) and len(metric) == 2:
            found.running[f"metric/{name}/running"] = tf.convert_to_tensor(metric[0])
            found.updates.append(getattr(metric[1], "op", metric[1]))
        elif tf.is_tensor(metric):
            found.means[f"metric/{name}/mean"] = tf.reduce_mean(tf.cast(metric, tf.float32))
        else:
            raise Error(
                f"metric {name!r} is a {type(metric).__name__}. Give a tf.compat.v1.metrics pair, "
                "a Keras metric or a tensor."
            )
    return found
