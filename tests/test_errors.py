import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st
from synthetic.cohorts import make_blobs, make_sample_table

import scimmuno as si
from scimmuno._errors import (
    Argument,
    InputWarning,
    InvalidInputError,
    Message,
    MissingFileError,
    MissingKeyError,
    render_message,
)


@pytest.mark.parametrize("error_type", [InvalidInputError, MissingKeyError, MissingFileError, InputWarning])
@given(st.text("ab{}`'%\\", min_size=1))
def test_user_text_survives_rendering_and_transfer_between_processes(error_type, text):
    error = pickle.loads(pickle.dumps(error_type(text, Message("Pass {} for {}.", Argument("fdr", 0.1), text))))
    assert str(error) == f"{text} Pass `fdr=0.1` for {text}."
    assert render_message(error, lambda argument: argument.name.upper()) == f"{text} Pass FDR for {text}."


def test_an_error_has_its_cause_and_its_arguments_as_fields():
    with pytest.raises(ValueError) as caught:
        si.tl.daseq(make_blobs(make_sample_table().assign(condition=list("abc") * 4)), contrast="trend")
    assert caught.value.cause == "A trend needs the order of the groups of 'condition', which is not defined."
    assert caught.value.advice.fields == (Argument("contrast", ("trend", "a", "b", "c")),)
