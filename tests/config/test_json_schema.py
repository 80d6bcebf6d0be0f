"""The JSON schema accepts what the commands accept, and finds the usual slips."""

import json

import pytest
from helpers import REPOSITORY
from jsonschema import Draft7Validator
from option_schema import option_schema

from lmlt_arch.archs.lmlt_arch import LMLT
from lmlt_arch.common.errors import UserError
from lmlt_arch.config.components import checked_arguments
from lmlt_arch.config.degradation import DegradedDatasetOptions
from lmlt_arch.config.option_file import read_option_file
from lmlt_arch.config.schema import Options, validate
from lmlt_arch.recipes.templates import SCHEMA_FILE

SCHEMA = json.loads(SCHEMA_FILE.read_text())
VALIDATOR = Draft7Validator(SCHEMA)
PHOTO_FILE = REPOSITORY / "options/train_LMLT_Tiny_photo_x2.yml"


def test_it_has_the_keys_of_the_typed_options():
    """Not the whole text, which varies with the versions of pydantic and torch."""

    def keys(schema):
        sections = schema["definitions"] | {"top": schema}
        found = {name: list(section["properties"]) for name, section in sections.items()}
        cases = sections["Network"]["allOf"] + sections["DatasetOptions"]["allOf"]
        types = [sections[name]["properties"]["type"] for name in ("SingleLoss", "Metric")]
        return found, [list(case["then"]["properties"]) for case in cases], types

    Draft7Validator.check_schema(SCHEMA)
    assert keys(SCHEMA) == keys(option_schema()), "run `make options`"


def test_every_shipped_file_leads_to_it_and_passes():
    for file in (REPOSITORY / "options").rglob("*.yml"):
        location = file.read_text().splitlines()[0].partition("$schema=")[2]
        assert (file.parent / location).read_bytes() == SCHEMA_FILE.read_bytes()
        VALIDATOR.validate(read_option_file(file))
    for file in (REPOSITORY / "tests/released").glob("*/*.yml"):
        VALIDATOR.validate(read_option_file(file))


def commands_accept(written):
    try:
        options = validate(Options, written)
        if options.network_g.type == "LMLT":
            checked_arguments(LMLT, options.network_g, "network_g")
        if options.datasets["train"].type == "DamagedPhotoDataset":
            validate(DegradedDatasetOptions, written["datasets"]["train"])
    except UserError:
        return False
    return True


@pytest.mark.parametrize(
    ("edits", "is_valid"),
    [
        ("train:total_iter=5e3 val=~ logger:print_freq=~ path:anything=~", True),
        ("model_type=Mine train:mine=1 mine=1 path:mine=1", True),
        ("datasets:train:type=Mine datasets:train:mine=1", True),
        ("network_g:type=Mine network_g:mine=1", True),
        ("network_g:gelu=false network_g:position=~ datasets:val=~", True),
        ("datasets:train:damage=mild datasets:train:gt_zoom=0.5", True),
        ("datasets:train:damage:preset=photo datasets:train:damage:jpeg:probability=1", True),
        ("train:total_iters=5", False),
        ("train:total_iter=0", False),
        ("train:precision=half", False),
        ("scale=two", False),
        ("logger:print_frequency=1", False),
        ("network_g:dims=8", False),
        ("network_g:n_blocks=2.5", False),
        ("datasets:train:gt_sizes=64", False),
        ("datasets:train:type=PairedImageDataset", False),
        ("datasets:train:damage=mildd", False),
        ("datasets:train:damage:jpeg:quality=[0,50]", False),
    ],
)
def test_it_agrees_with_the_commands(edits, is_valid):
    written = read_option_file(PHOTO_FILE, edits.split())
    assert VALIDATOR.is_valid(written) == commands_accept(written) == is_valid
