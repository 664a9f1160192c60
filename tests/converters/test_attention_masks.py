"""Each record of a text model gets its own attention mask."""

import warnings

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import parser

import jaxtrust as jt

RNG = np.random.default_rng(0)
MASK = (np.arange(6)[None] < np.array([[4], [6], [2], [5], [3]])).astype(np.int64)
TOKENS = np.where(MASK, RNG.integers(4, 20, MASK.shape), 3)


class MeanOfTokens(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(20, 3)

    def forward(self, input_ids, attention_mask):
        weights = attention_mask[..., None].float()
        return (self.table(input_ids) * weights).sum(1) / weights.sum(1)


def test_a_pytorch_examples_mask_tells_the_padding_token():
    module = MeanOfTokens()
    model = jt.convert(module, example={"input_ids": TOKENS[:2], "attention_mask": MASK[:2]})
    expected = module(torch.tensor(TOKENS), torch.tensor(MASK)).detach()
    np.testing.assert_allclose(model(TOKENS), expected, atol=1e-6)
    assert "padding token 3" in model.notes[0]


def test_a_mask_that_the_tokens_do_not_tell_is_refused():
    with pytest.raises(jt.InputError, match="does not follow from their tokens"):
        jt.convert(MeanOfTokens(), example=(np.full_like(TOKENS, 3), MASK), input=0)


def test_an_onnx_examples_mask_tells_the_padding_token():
    proto = parser.parse_model(
        """<ir_version: 8, opset_import: ["" : 17]>
        text (int64[N, 6] input_ids, int64[N, 6] attention_mask) => (float[N, 6] y) {
            tokens = Cast<to = 1>(input_ids)
            weights = Cast<to = 1>(attention_mask)
            y = Mul(tokens, weights)
        }"""
    )
    feed = {"input_ids": TOKENS, "attention_mask": MASK}
    model = jt.convert(proto, example=feed, input="input_ids")
    (expected,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feed)
    np.testing.assert_array_equal(model(TOKENS), expected)


@pytest.mark.slow
def test_a_hugging_face_classifier_ignores_its_padding():
    with warnings.catch_warnings(action="ignore"):
        import transformers

        sizes = {"vocab_size": 20, "dim": 8, "n_layers": 1, "n_heads": 2, "hidden_dim": 8}
        config = transformers.DistilBertConfig(**sizes, initializer_range=0.5, pad_token_id=3)
        module = transformers.DistilBertForSequenceClassification(config).eval()
    expected = module(torch.tensor(TOKENS), torch.tensor(MASK)).logits.detach()
    np.testing.assert_allclose(jt.convert(module, example=TOKENS[1:2])(TOKENS), expected, atol=1e-5)
