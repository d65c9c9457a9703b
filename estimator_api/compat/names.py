"""Where each of the vendor's and Estimator's names comes from."""

_ESTIMATOR = "estimator_api.compat.estimator"
_VENDOR = "estimator_api.compat.vendor"
_OLD = "tensorflow_estimator.python.estimator"

# Packages that are ours under another name, with all that they hold.
ALIASES = {
    "cerebras.pytorch": "estimator_api.pytorch",
    "cerebras_pytorch": "estimator_api.pytorch",
    f"{_OLD}.estimator_lib": _ESTIMATOR,
}

# A module's source, and its names. `a=b` is the source's b, offered as a.
MODULES = {
    "cerebras.tf.cs_estimator": ("estimator_api", "CerebrasEstimator"),
    "cerebras.tf.cs_estimator_spec": ("estimator_api", "CSEstimatorSpec"),
    "cerebras.tf.run_config": ("estimator_api", "CSRunConfig"),
    "cerebras.tf.summary": (_VENDOR, "cs1_enable_summaries cs1_disable_summaries"),
    "cerebras.tf.host_call": (_VENDOR, "host_call_to_eval_metric_ops validate_host_call"),
    "cerebras.tf.tf_helper": (_VENDOR, "GetWeights boundary_cast summarize_tensor summary_layer"),
    "cerebras.pb.stack.full_pb2": (_VENDOR, "FullConfig=Message"),
    "cerebras.pb.stack.autogen_pb2": (_VENDOR, "AP_DISABLED AP_ENABLED"),
    "cerebras.pb.tf.csconfig_pb2": (_VENDOR, "CSConfig=Message"),
    "cerebras.pb.common.tri_state_pb2": (_VENDOR, "TS_DEFAULT TS_DISABLED TS_ENABLED"),
    "cerebras.pb.common.cerebras_type_pb2": (_VENDOR, "T_CB16 T_F16 T_F32"),
    f"{_OLD}.estimator": (_ESTIMATOR, "Estimator EstimatorV2=Estimator WarmStartSettings"),
    f"{_OLD}.model_fn": (_ESTIMATOR, "EstimatorSpec ModeKeys"),
    f"{_OLD}.mode_keys": (_ESTIMATOR, "ModeKeys"),
    f"{_OLD}.run_config": (_ESTIMATOR, "RunConfig"),
    f"{_OLD}.training": (_ESTIMATOR, "EvalSpec TrainSpec train_and_evaluate"),
    f"{_OLD}.export.export_output": (
        "estimator_api.compat.export",
        "ClassificationOutput ExportOutput PredictOutput RegressionOutput",
    ),
    f"{_OLD}.inputs.numpy_io": ("estimator_api.compat.inputs", "numpy_input_fn"),
}
