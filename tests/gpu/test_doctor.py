from streamer_app.cli import doctor


def test_every_gpu_passes():
    found = list(doctor.gpus())
    assert {finding.check for finding in found} == {"gpu", "pinning", "gpu sharing"}
    assert [finding for finding in found if finding.status != "ok"] == []
