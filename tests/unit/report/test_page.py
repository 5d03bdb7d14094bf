"""The report of a real run and sweep: escaping, self-containment and the sweep's columns."""

import base64
import csv
import re
from pathlib import Path
from xml.etree import ElementTree

from report_support import Page
from support import TINY_PARAMS, make_shards, make_tiny_params, train_and_evaluate

from lifelane.pipeline.grid import compare
from lifelane.report.page import report


def test_report_embeds_all_resources_and_escapes_names(demo_dataset, capsys):
    rename = {"Car": "</script><b>x</b>", "Tram": "=1+1", "Truck": "[red]$\\x$"}
    data = TINY_PARAMS["data"] | {"root": demo_dataset, "rename": rename}
    scenario = {"kind": "chunks", "chunks": 2}
    shards = make_shards("shards", data, scenario)
    params = make_tiny_params("slda", scenario=scenario)
    train_and_evaluate(params, shards)
    sweep = {"grid": "methods", "seeds": [0], "grids": {"methods": {"=2+2": {}, "<i>y</i>": {}}}}
    compare(params | {"compare": sweep}, shards, Path("results"))
    report(params | {"data": {"rename": rename}}, shards, Path("results"))

    page = Page()
    assert "<b>x" not in page.source and "<i>y" not in page.source
    assert set(rename.values()) <= {row[0] for row in page.read_rows("class-table")}
    assert [row[0] for row in page.read_rows("sweep-table")] == ["=2+2", "<i>y</i>"]
    uris = re.findall('(?:src|href)="(.*?)"', page.source)
    assert all(uri.startswith(("data:", "#")) for uri in uris)
    plot_uri = page.find_element("training").find("img").get("src")
    plot = ElementTree.fromstring(base64.b64decode(plot_uri.partition(",")[2]))
    assert set(rename.values()) <= set(plot.itertext())
    for filename in ("table.csv", "times.csv"):
        rows = csv.reader(Path("results/compare", filename).read_text().splitlines())
        fields = [field for row in rows for field in row]
        assert "'=2+2" in fields
        assert not any(field.startswith("=") for field in fields)
    output = capsys.readouterr().out
    assert all(name in output for name in rename.values())

    # The sweep is current, this scenario has no rules, and this method has no learning rate.
    assert not re.search("out of date|rules kept|rate", page.read_text("sweep"), re.IGNORECASE)
    assert page.read_rows("sweep-table")[0][2] == page.find_element("amca").findtext("b")
