import _source  # noqa: F401

from lifelane.common.project import RESULTS, SHARDS, stage
from lifelane.pipeline.evaluate import evaluate

if __name__ == "__main__":
    with stage() as params:
        evaluate(params, SHARDS, RESULTS)
