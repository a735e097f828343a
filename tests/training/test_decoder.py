import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import sparsegrad_lab as sg


@pytest.mark.parametrize("training", [True, False])
def test_a_token_sees_only_those_before_it(training):
    model, ids = sg.models.decoder(30, 8, 2).train(training), torch.randint(30, (2, 9))
    with torch.set_grad_enabled(training):
        assert_close(model(ids)["logits"][:, :4], model(ids[:, :4])["logits"])


def test_its_loss_is_that_of_the_next_token_without_padding():
    model, ids = sg.models.decoder(30, 8, 2), torch.randint(30, (2, 9))
    labels = ids.clone()
    labels[1, 5:] = -100
    output = model(ids, labels)
    assert_close(output["loss"], F.cross_entropy(output["logits"][:, :-1].mT, labels[:, 1:]))


def test_too_many_tokens_are_named():
    with pytest.raises(ValueError, match="at most 4, got 5"):
        sg.models.decoder(context=4)(torch.zeros(1, 5, dtype=torch.long))
