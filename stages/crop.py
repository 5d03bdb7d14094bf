import _source  # noqa: F401

from lifelane.common.project import RESULTS, SHARDS, stage
from lifelane.pipeline.crop import crop_dataset

if __name__ == "__main__":
    with stage() as params:
        crop_dataset(params, SHARDS, RESULTS)
