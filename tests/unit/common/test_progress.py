from lifelane.common import progress


def test_log_lines_estimate_remaining_time_at_growing_intervals(monkeypatch, capsys):
    clock = iter(range(101))
    monkeypatch.setattr(progress.time, "monotonic", lambda: next(clock))
    with progress.show_progress("train") as on_progress:
        first_half = progress.scale_progress(on_progress, 0, 0.5)
        assert len(list(progress.iter_with_progress(range(20), 20, first_half))) == 20
    assert capsys.readouterr().err.splitlines() == [
        "train: 8%, 00:03 elapsed, 00:37 remaining",
        "train: 15%, 00:06 elapsed, 00:34 remaining",
        "train: 30%, 00:12 elapsed, 00:28 remaining",
    ]


def test_terminal_shows_a_bar(monkeypatch, capsys):
    monkeypatch.setattr(progress.sys.stderr, "isatty", lambda: True)
    with progress.show_progress("train") as on_progress:
        on_progress(0.5)
        progress.print_status("done")
    output = capsys.readouterr()
    assert "train:  50%" in output.err and output.out == "done\n"
