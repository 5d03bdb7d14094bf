import _source  # noqa: F401

from lifelane.common.project import RESULTS, stage
from lifelane.pipeline.validate import validate

if __name__ == "__main__":
    with stage() as params:
        validate(params, RESULTS)
