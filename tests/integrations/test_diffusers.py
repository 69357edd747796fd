"""`from_pretrained` of a diffusers pipeline or model, against diffusers' own loader."""

import shutil
import sys

import diffusers
import pytest
import torch
import transformers
from diffusers import DiffusionPipeline, UNet2DModel

import streamer
from streamer.errors import FormatError, IntegrityError, NotFoundError, OptionError
from tests.integrations.reference import aligned, edit_config, edit_weights
from tests.rigs.tensors import assert_identical

WEIGHTS = "diffusion_pytorch_model.safetensors"
SMALL = {"block_out_channels": [8], "norm_num_groups": 4, "layers_per_block": 1}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Stable Diffusion with sharded models. All but the VAE also have another, fp16 variant."""
    folder, letters = tmp_path_factory.mktemp("diffusers") / "pipeline", ["a", "a</w>", "b</w>"]
    vocab = {it: n for n, it in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    text = {"vocab_size": 5, "bos_token_id": 0, "eos_token_id": 1, "num_hidden_layers": 1}
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}

    def build():
        return diffusers.StableDiffusionPipeline(
            vae=diffusers.AutoencoderKL(**SMALL),
            unet=diffusers.UNet2DConditionModel(8, cross_attention_dim=16, **SMALL, **blocks),
            text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes, **text)),
            tokenizer=transformers.CLIPTokenizer(vocab=vocab, merges=[], model_max_length=8),
            scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False, beta_end=0.01),
            safety_checker=None,
            feature_extractor=transformers.CLIPImageProcessor(),
            requires_safety_checker=False,
        )

    build().to(torch.float16).save_pretrained(folder, variant="fp16", max_shard_size="20KB")
    for file in folder.glob("vae/*fp16*"):
        file.unlink()
    build().save_pretrained(folder.with_name("plain"), max_shard_size="40KB")
    shutil.copytree(folder.with_name("plain"), folder, dirs_exist_ok=True)
    assert len(list(folder.glob("unet/*-00001-of-*"))) == 2
    return folder


@pytest.fixture
def pipeline(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "pipeline")


@pytest.fixture
def unet(tmp_path):
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
    UNet2DModel(8, **SMALL, **blocks).save_pretrained(tmp_path / "unet")
    return tmp_path / "unet"


def assert_same(model, reference):
    assert type(model) is type(reference) and not model.training
    assert_identical(model.state_dict(), aligned(reference).state_dict())
    assert_identical(dict(model.named_buffers()), dict(reference.named_buffers()))


def assert_same_pipeline(pipeline, reference):
    assert type(pipeline) is type(reference)
    for name, theirs in reference.components.items():
        assert type(getattr(pipeline, name)) is type(theirs)
        if isinstance(theirs, torch.nn.Module):
            assert_same(getattr(pipeline, name), theirs)


def image(pipeline, *prompt):
    seeded = torch.Generator().manual_seed(0)
    return pipeline(*prompt, num_inference_steps=2, generator=seeded, output_type="np").images


@pytest.mark.parametrize("served", ["disk", "minio", "hub", "stand-in"], indirect=True)
def test_a_pipeline_makes_the_same_image(saved, served):
    ours, theirs = (
        streamer.from_pretrained(**served(saved)),
        DiffusionPipeline.from_pretrained(saved),
    )
    assert_same_pipeline(ours, theirs)
    assert ours.config.requires_safety_checker is False
    assert (image(ours, "a b") == image(theirs, "a b")).all()


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_variant_that_one_component_lacks(saved, minio, client, dtype):
    arguments, url = {"variant": "fp16", "dtype": dtype}, minio.upload(saved, "variants")
    theirs = DiffusionPipeline.from_pretrained(saved, **arguments)
    assert_same_pipeline(streamer.from_pretrained(url, **arguments, via=client), theirs)
    assert len(client.models()) == 3
    with pytest.raises(NotFoundError, match="variant 'bf16'"):
        streamer.from_pretrained(saved, variant="bf16")


def test_a_variant_that_lacks_a_shard_is_not_replaced(pipeline):
    next(pipeline.glob("unet/*fp16-00001-*")).unlink()
    with pytest.raises(NotFoundError, match="fp16-00001"):
        streamer.from_pretrained(pipeline, variant="fp16")


def test_components_and_classes_of_the_callers(pipeline):
    vae = streamer.from_pretrained(pipeline / "vae")
    shutil.rmtree(pipeline / "vae")
    for asked in (diffusers.AutoPipelineForImage2Image, diffusers.StableDiffusionImg2ImgPipeline):
        loaded = streamer.from_pretrained(pipeline, model_class=asked, vae=vae)
        assert type(loaded) is diffusers.StableDiffusionImg2ImgPipeline and loaded.vae is vae
    with pytest.raises(OptionError, match="does not take 'device_map'"):
        streamer.from_pretrained(pipeline, device_map="balanced")
    with pytest.raises(OptionError, match="a model or a pipeline"):
        streamer.from_pretrained(pipeline, model_class=diffusers.DDIMScheduler)


def test_a_pipelines_own_model_and_a_renamed_class(pipeline):
    from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    sizes["num_hidden_layers"] = 1
    config = transformers.CLIPConfig(text_config=sizes, vision_config=sizes, projection_dim=8)
    StableDiffusionSafetyChecker(config).save_pretrained(pipeline / "safety_checker")
    named = {"safety_checker": ["stable_diffusion", "StableDiffusionSafetyChecker"]}
    named["feature_extractor"] = ["transformers", "CLIPFeatureExtractor"]
    edit_config(pipeline, "model_index.json", **named)
    ours = streamer.from_pretrained(pipeline)
    assert_same_pipeline(ours, DiffusionPipeline.from_pretrained(pipeline))
    assert type(ours.safety_checker) is StableDiffusionSafetyChecker


@pytest.mark.parametrize(
    "changes",
    [
        {"scheduler": ["planted", "Scheduler"]},
        {"scheduler": ["diffusers.schedulers", "DDIMScheduler"]},
        {"scheduler": ["transformers", "pipeline"]},
        {"scheduler": ["__class__", "__base__"]},
        {"scheduler": ["diffusers", "DiffusionPipeline"]},
        {"scheduler": "DDIMScheduler"},
        {"scheduler": None},
        {"_class_name": ["planted", "Pipeline"]},
        {"_class_name": "UNet2DModel"},
    ],
)
def test_only_the_libraries_own_classes_are_taken(pipeline, monkeypatch, changes):
    for folder in (pipeline, pipeline / "scheduler"):
        (folder / "planted.py").write_text("")
    monkeypatch.syspath_prepend(pipeline)
    edit_config(pipeline, "model_index.json", **changes)
    with pytest.raises(FormatError, match=r"model_index.json names .* pass \w+="):
        streamer.from_pretrained(pipeline)
    assert not [name for name in sys.modules if "planted" in name]


@pytest.mark.parametrize("served", ["disk", "hub"], indirect=True)
def test_an_early_pipeline_with_one_folder_and_old_names(unet, served):
    old = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
    for name, tensor in streamer.load(unet, include=["*.to_*"]).items():
        [new] = (name.replace(now, then) for now, then in old.items() if now in name)
        edit_weights(unet, {name: None, new: tensor}, WEIGHTS)
    diffusers.DDPMScheduler().save_pretrained(unet)
    index = {"unet": ["diffusers", "UNet2DModel"], "scheduler": ["diffusers", "DDPMScheduler"]}
    (unet / "model_index.json").write_text('{"_class_name": "DDPMPipeline"}')
    edit_config(unet, "model_index.json", **index)
    ours, theirs = streamer.from_pretrained(**served(unet)), DiffusionPipeline.from_pretrained(unet)
    assert_same_pipeline(ours, theirs)
    assert (image(ours) == image(theirs)).all()


def test_a_pipeline_that_is_replaced_between_its_components(pipeline, saved, tmp_path):
    (link := tmp_path / "current").symlink_to(saved)
    (vae := streamer.from_pretrained(saved / "vae")).quant_conv.bias.data.fill_(1)
    shutil.rmtree(pipeline / "vae")
    vae.save_pretrained(pipeline / "vae")

    def replace(name, tensor):
        if name == "quant_conv.bias" and versions:
            link.unlink()
            link.symlink_to(versions.pop(0))
        return tensor

    versions = [pipeline]
    assert streamer.from_pretrained(link, transform=replace).vae.quant_conv.bias.sum() == 8
    versions = [saved, pipeline, saved]
    with pytest.raises(IntegrityError, match="changed as it was being loaded"):
        streamer.from_pretrained(link, transform=replace)


def test_a_component_gives_the_same_output(unet, served):
    ours, theirs = streamer.from_pretrained(**served(unet)), UNet2DModel.from_pretrained(unet)
    assert_same(ours, theirs)
    sample = torch.randn(1, 3, 8, 8)
    assert torch.equal(ours(sample, 3).sample, theirs(sample, 3).sample)


def test_layers_that_diffusers_keeps_in_float32(unet, client, monkeypatch):
    monkeypatch.setattr(UNet2DModel, "_keep_in_fp32_modules", ["time_embedding"])
    ours = streamer.from_pretrained(unet, dtype="bfloat16", via=client)
    assert {it.dtype for it in ours.parameters()} == {torch.bfloat16, torch.float32}
    assert_same(ours, UNet2DModel.from_pretrained(unet, dtype=torch.bfloat16))


def test_weights_that_do_not_fit_are_named(unet):
    edit_weights(unet, {"conv_in.bias": None, "stray": torch.ones(1)}, WEIGHTS)
    with pytest.raises(FormatError, match=r"UNet2DModel: 1 missing: 'conv_in.bias'"):
        streamer.from_pretrained(unet)
    with pytest.warns(streamer.StreamerWarning, match="no place for: 'stray'"):
        assert not streamer.from_pretrained(unet, optional=["conv_in.*"]).conv_in.bias.is_meta
    for wrong, message in ((torch.ones(3), r"\[3\], not \[8\]"), (torch.ones(8).char(), "int8")):
        edit_weights(unet, {"conv_in.bias": wrong}, WEIGHTS)
        with pytest.raises(FormatError, match=f"conv_in.bias.*{message}"):
            streamer.from_pretrained(unet, strict=False)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": {"quant_method": "torchao"}}, "names a quantiser"),
        ({"block_out_channels": "wide"}, "cannot build"),
        ({"_class_name": "Unheard"}, "model_class="),
    ],
)
def test_bad_configs(unet, changes, message):
    edit_config(unet, **changes)
    with pytest.raises(FormatError, match=message):
        streamer.from_pretrained(unet, dtype="float16")
    assert torch.get_default_dtype() is torch.float32
