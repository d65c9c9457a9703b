"""Trains, evaluates or compiles a CNN with batch norm on MNIST. See --help."""

from data import eval_input_fn, train_input_fn
from model import model_fn

from estimator_api.run import main

if __name__ == "__main__":
    main(model_fn, train_input_fn, eval_input_fn)
