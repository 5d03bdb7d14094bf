import _source  # noqa: F401

from lifelane.common.project import DEMO, stage
from lifelane.data.demo import prepare_demo

if __name__ == "__main__":
    with stage() as params:
        prepare_demo(params, DEMO)
