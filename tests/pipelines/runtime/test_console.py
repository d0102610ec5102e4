import logging

from pipelines.runtime import console


def test_print_status_writes_the_text_literally_to_stderr(capsys):
    console.print_status("[b] 100% :smile:")
    assert capsys.readouterr() == ("", "[b] 100% :smile:\n")


def test_print_status_at_log_level_warning_is_silent(capsys, caplog):
    with caplog.at_level(logging.WARNING, logger="pipelines"):
        console.print_status("hidden")
    assert capsys.readouterr() == ("", "")


def test_track_progress_without_a_terminal_limits_the_line_rate(capsys):
    with console.track_progress("step", 3) as update_progress:
        update_progress(1, "loss 0.5")
        update_progress(2)
    assert capsys.readouterr().err == "step 1/3  loss 0.5\n"


def test_format_table_aligns_each_column():
    header, rows = ["class", "AP"], [["cat", "0.500"], ["bicycle", "-"]]
    assert console.format_table(header, rows) == ["class       AP", "cat      0.500", "bicycle      -"]
    assert console.format_table(header, rows, "><") == ["  class  AP", "    cat  0.500", "bicycle  -"]
