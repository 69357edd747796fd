from streamer_app.cli import findings


def test_every_card_passes():
    found = list(findings.gpus())
    assert {finding.check for finding in found} == {"gpu", "pinning", "gpu sharing"}
    assert [finding for finding in found if finding.status != "ok"] == []
