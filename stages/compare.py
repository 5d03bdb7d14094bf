import _source  # noqa: F401

from lifelane.common.project import RESULTS, SHARDS, stage
from lifelane.pipeline.grid import compare

if __name__ == "__main__":
    with stage() as params:
        compare(params, SHARDS, RESULTS)
