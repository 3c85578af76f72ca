"""Images in a pipeline and in a `TextGenerator`, on a tiny model and on SmolVLM."""

import base64
import io
import pickle

import datasets
import pytest
import torch
import transformers
from PIL import ExifTags, Image

import hf_paged
from hf_paged import TextGenerator
from hf_paged.patches.generate import in_order
from tests.models.test_images import watch_tower
from tests.support.models import assert_route, byte_tokenizer, pair, text_model, with_logits
from tests.support.vision import chat, picture, tiny_llava

GREEDY = {"do_sample": False, "max_new_tokens": 6}
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture
def llava():
    model, processor = tiny_llava()
    return *pair(model), processor


def answer(stock, processor, messages, **settings):
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    output = stock.generate(**inputs, **GREEDY | settings)[0, inputs["input_ids"].shape[1] :]
    return processor.tokenizer.decode(output, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def as_png(image, **options):
    image.save(file := io.BytesIO(), "png", **options)
    return file.getvalue()


def chats():
    return [
        chat(f"Question {n}", *[picture(seed) for seed in seeds]) for n, seeds in enumerate([[0], [1], [], [1, 0], [0]])
    ]


@pytest.mark.parametrize("settings", [{}, {"num_beams": 2}, {"max_time": 1e6}], ids=str)
def test_a_pipeline_batches_continuously(llava, settings, monkeypatch):
    *models, processor = llava
    stock, paged = (transformers.pipeline("image-text-to-text", m, processor=processor, device="cpu") for m in models)
    seen = watch_tower(paged.model, monkeypatch)
    results = [pipe(text=chats(), generate_kwargs=GREEDY | settings, return_full_text=False) for pipe in (stock, paged)]
    assert [[row[0]["generated_text"] for row in each] for each in results] == [
        [r[0]["generated_text"] for r in results[0]]
    ] * 2
    if "max_time" not in settings:
        assert_route(paged, "continuous")
        assert hf_paged.stats(paged).peak_running >= 5 and len(seen) == 2


@pytest.mark.parametrize("settings", [{}, {"max_time": 1e6}], ids=str)
def test_chats_with_and_without_images(llava, settings):
    stock, paged, processor = llava
    generator, expected = (
        TextGenerator(paged, processor, **GREEDY | settings),
        [answer(stock, processor, c) for c in chats()],
    )
    assert generator.generate(chats()) == expected and len(set(expected)) == len(expected)
    assert_route(paged, "cache" if settings else "continuous")
    assert "".join(generator.stream(chats()[3])) == expected[3]
    assert generator.generate([{"role": "user", "content": "Question 2"}]) == expected[2]


def test_embeddings_in_flight_are_bounded(llava, monkeypatch):
    stock, paged, processor = llava
    monkeypatch.setattr(in_order, "MAX_MEDIA_BYTES", 3000)
    rows = [chat("What?", picture(seed)) for seed in range(6)]
    assert TextGenerator(paged, processor, **GREEDY).generate(rows) == [answer(stock, processor, row) for row in rows]
    assert hf_paged.stats(paged).peak_running == 2


def test_every_way_to_give_an_image(llava, tmp_path):
    stock, paged, processor = llava
    image, path, turned = picture(0), tmp_path / "ä cat.png", Image.Exif()
    image.save(path)
    turned[ExifTags.Base.Orientation] = 6
    url = "data:image/png;base64," + base64.b64encode(as_png(image)).decode()
    parts = [{"type": "image", "image": source} for source in (path, as_png(image), image.convert("RGBA"))]
    parts += [{"type": "image", "path": str(path)}, {"type": "image_url", "image_url": {"url": url}}, image]
    parts += [{"type": "image", "image": as_png(image.transpose(Image.Transpose.ROTATE_90), exif=turned)}]
    rows = [[{"role": "user", "content": [part, "What?"]}] for part in parts]
    assert set(TextGenerator(paged, processor, **GREEDY).generate(rows)) == {
        answer(stock, processor, chat("What?", image))
    }


@pytest.mark.parametrize("form", [None, "arrow"])
def test_a_column_of_images(llava, form, tmp_path):
    stock, paged, processor = llava
    for part in (stock, processor):
        part.save_pretrained(tmp_path)
    images, bare = [picture(0), None, picture(1)], [{"type": "text", "text": "Hi"}, {"type": "image"}]
    generator = pickle.loads(pickle.dumps(TextGenerator(tmp_path, image_column="image", **GREEDY)))
    expected = [answer(stock, processor, chat("Hi", *filter(None, [image]))) for image in images]
    data = datasets.Dataset.from_dict({"prompt": [chat("Hi")] * 3, "image": images}).with_format(form)
    assert list(data.map(generator, batched=True).with_format(None)["completion"]) == expected
    generator = TextGenerator(paged, processor, image_column="image", **GREEDY)
    assert generator({"prompt": ["Hi"], "image": [[images[0]]]})["completion"] == expected[:1]
    after = [{"role": "user", "content": [bare[0], {"type": "image", "image": images[0]}]}]
    row = {"prompt": [[{"role": "user", "content": bare}]], "image": images[:1]}
    assert generator(row)["completion"] == [answer(stock, processor, after)]


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"image": "absent.png"}, r"image 0 of row 2 \('absent.png'\) cannot be read: there is no such file"),
        ({"image": b"not an image"}, "image 0 of row 2 .* cannot be read"),
        ({"image": as_png(picture(0))[:200]}, "image 0 of row 2 .* cannot be read: .*truncated"),
        ({"image": None}, "row 2 has 1 image parts with no image"),
    ],
)
def test_a_bad_image_names_its_row_before_any_work(llava, part, message):
    _, paged, processor = llava
    with pytest.raises(ValueError, match=message):
        TextGenerator(paged, processor).generate(
            [*chats()[:2], [{"role": "user", "content": [{"type": "image", **part}]}]]
        )
    assert hf_paged.stats(paged).computed_tokens == 0


def test_a_model_of_text_alone_refuses_an_image():
    with pytest.raises(ValueError, match="row 1 has an image, but LlamaForCausalLM takes text alone"):
        TextGenerator(text_model(), byte_tokenizer()).generate(["Hi", chat("What?", picture(0))])


@pytest.mark.system
def test_smolvlm():
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False, padding_side="left")
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    red, blue = (Image.new("RGB", (64, 48), colour) for colour in ("red", "blue"))
    rows = [chat("What colour is this? One word.", red), chat("Name the colour.", blue), chat("Hello")]
    inputs = processor.apply_chat_template(
        rows,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs={"padding": True},
    )
    settings = {"do_sample": False, "max_new_tokens": 4, "min_new_tokens": 4}
    expected = model.generate(**inputs, **settings, return_dict_in_generate=True, output_logits=True)
    tokens, logits = with_logits(hf_paged.enable(model), **inputs, **settings)
    assert_route(model, "continuous")
    assert torch.equal(tokens, expected.sequences)
    torch.testing.assert_close(tuple(logits), expected.logits, atol=2e-3, rtol=0)
    assert "red" in TextGenerator(model, processor, **GREEDY).generate(rows[0]).lower()
