import _source  # noqa: F401

from lifelane.common.garbage_collection import freeze_imported_objects
from lifelane.common.project import RESULTS, SHARDS, stage

if __name__ == "__main__":
    with stage() as params:
        with freeze_imported_objects():
            from lifelane.report.page import report

        report(params, SHARDS, RESULTS)
