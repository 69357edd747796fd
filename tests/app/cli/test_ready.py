import pytest
import torch

import streamer
from streamer_app.cli.ready import ready


def test_a_name_is_ready_only_with_the_weights_of_its_source(client, daemon, origin, checkpoint):
    url = f"{origin.url}/{checkpoint.name}"
    with pytest.raises(streamer.StreamerError, match="'m'"):
        ready("m", url=daemon.url)
    origin.hold_tensors()
    client.load(url, name="m", wait=False)
    with pytest.raises(streamer.StreamerError, match="is loading"):
        ready("m", url=daemon.url)
    origin.gate.set()
    client.load(url, name="m")
    ready("m", source=f"{url}?signature=1", url=daemon.url)
    with pytest.raises(streamer.StreamerError, match="not from 's3://other'"):
        ready("m", source="s3://other", url=daemon.url)


def test_a_channel_must_be_followed(client, daemon, tmp_path):
    with streamer.Publisher(channel := str(tmp_path / "channel")) as publisher:
        publisher.publish({"w": torch.zeros(4)})
    client.load(channel, name="m")
    with pytest.raises(streamer.StreamerError, match="does not follow"):
        ready("m", channel=channel, url=daemon.url)
    client.load(channel, name="m", follow=True)
    ready("m", channel=f"{channel}/", url=daemon.url)
    with pytest.raises(streamer.StreamerError, match="does not follow"):
        ready("m", channel=f"{channel}-2", url=daemon.url)
