from pathlib import Path

from kvplug_bench import sampling


def test_it_reports_each_sampler_and_batch(monkeypatch, capsys):
    monkeypatch.setattr(sampling, "VOCAB_SIZE", 300)
    monkeypatch.setattr(sampling, "ROWS", 2)
    sampling.main([str(Path(__file__).parent.parent / "stored/format1")])
    report = capsys.readouterr().out
    assert (report.count("by sorting"), report.count(" us\n")) == (6, 2)
