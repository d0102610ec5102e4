import pytest
import yaml

from pipelines.config.training import PretrainConfig, TrainConfig, TuneConfig
from yolo_core.errors import UserError

TINY_ANCHORS = [(10, 14), (23, 27), (37, 58), (81, 82), (135, 169), (344, 319)]


@pytest.fixture
def load_config(tmp_path):
    def load_text(text, config_type=TuneConfig):
        (tmp_path / "config.yaml").write_text(text)
        return config_type(config=tmp_path / "config.yaml", data="x")

    return load_text


@pytest.mark.parametrize("name", ["2024", "010", "1.10", "no", "2024-01-31", "1e3", "0x1F", "1_000"])
def test_text_setting_keeps_its_spelling(load_config, name):
    config = load_config(f"name: {name}\nexperiment: {name}\nstorage: {name}")
    assert (config.name, config.experiment, config.storage.rpartition("/")[2]) == (name, name, name)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("epochs", "010", 10),
        ("epochs", "08", 8),
        ("learning_rate", "1e-3", 0.001),
        ("multi_scale", "no", False),
        ("multi_scale", "True", True),
        ("batch_size", "null", None),
        ("space", "{batch_size: [016, 32], flip: [0.5], hue: }", {"batch_size": [16, 32], "flip": [0.5], "hue": None}),
        ("space", "{multi_scale: [yes, no], optimizer: [sgd]}", {"multi_scale": [True, False], "optimizer": ["sgd"]}),
    ],
)
def test_value_is_converted_by_the_type_of_its_setting(load_config, name, text, expected):
    assert getattr(load_config(f"{name}: {text}"), name) == expected


@pytest.mark.parametrize(
    "text", ["10,14,  23,27,  37,58,  81,82,  135,169,  344,319", "[10,14, 23,27, 37,58, 81,82, 135,169, 344,319]"]
)
def test_flat_anchor_list_is_read_as_pairs(load_config, text):
    assert load_config(f"arch: yolov3-tiny\nanchors: {text}").anchors == TINY_ANCHORS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epochs: yes", "valid integer"),
        ("epochs: 1:30", "valid integer"),
        ("mosaic: on", "valid number"),
        ("space: {flip: [yes]}", "does not take true"),
        ("epochs: 1\nseed: 2\nepochs: 3", "line 3: the key 'epochs' is repeated"),
        ("space:\n  flip: {low: 0, low: 1}", "line 2: the key 'low' is repeated"),
        ("anchors: 1,2,3", "has 3 values"),
        ("arch: yolov2\nanchors: 1.3,1.7, 3.2,4.0, 5.1,8.1, 9.5,4.8, 11.2,10.0", "grid cells"),
        ("tracking_uri: postgresql://user:hunter2: a@host", "line 1"),
        ("postgresql://user:hunter2@host: 1", "unknown setting"),
    ],
)
def test_invalid_file_is_refused(load_config, text, message):
    with pytest.raises((ValueError, UserError), match=message) as raised:
        load_config(text)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("config_type", [TrainConfig, PretrainConfig, TuneConfig])
def test_dumped_config_is_read_back_unchanged(load_config, config_type):
    settings = config_type(data="x", name="010", learning_rate=1e-5).to_redacted_dict()
    assert load_config(yaml.safe_dump(settings), config_type).to_redacted_dict() == settings
