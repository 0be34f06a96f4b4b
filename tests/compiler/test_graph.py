"""The graph: how it prints, what its verifier refuses, and what its nodes claim."""

import dataclasses
from dataclasses import replace

import numpy as np
import pytest
from cells import SIZE, written
from support import TorchLoader, assert_same, epoch
from torchvision.transforms import RandomHorizontalFlip

from stoker import DataLoader
from stoker.compiler.frontend.trace import trace
from stoker.compiler.graph import Graph, Scope
from stoker.compiler.passes.pipeline import optimise
from stoker.ops.op import Effect

BODY = """x = np.log2(self.f64[i] * (self.mean + 1))
return self.jitter(torch.tensor(x)), self.frame.n[i]"""


def test_it_prints_one_line_a_node():
    assert str(
        optimise(trace(written(BODY, jitter=RandomHorizontalFlip()))).graph
    ).splitlines() == [
        "%0 = index  # int",
        "%1 = operator.getitem(float64[17, 4, 3], %0)  # float64[4, 3]",
        "%2 = operator.add(float64[3], 1)  # float64[3], folded",
        "%3 = operator.mul(%1, %2)  # float64[4, 3]",
        "%4 = numpy.log2(%3)  # float64[4, 3]",
        "%5 = torch.tensor(%4)  # torch.float64[4, 3]",
        "%6 = torchvision.transforms.RandomHorizontalFlip(%5)  # draw",
        "%7 = position(%0)  # int",
        "%8 = operator.getitem(int64[12], %7)  # int64[]",
        "%9 = tuple(%6, %8)",
        "return %9",
    ]


def test_passes_leave_the_graph_that_they_were_given():
    found = trace(written(BODY, jitter=RandomHorizontalFlip()))
    before = str(found.graph)
    assert str(optimise(found).graph) != before == str(found.graph)
    with pytest.raises(dataclasses.FrozenInstanceError):
        found.graph.result.args = ()


def changed(graph, number, **fields):
    node = graph.nodes[number]
    return graph.rewrite({node: replace(node, **fields)})


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda g: Graph(g.index, g.nodes[::-1], g.result), "does not come before it"),
        (lambda g: Graph(g.index, (g.nodes[0], *g.nodes), g.result), "occurs twice"),
        (lambda g: Graph(g.index, g.nodes[:-1], g.result), "result is not in the graph"),
        (lambda g: changed(g, 3, scope=Scope.FOLDED), "outlasts an input"),
        (lambda g: changed(g, 5, effect=Effect.PURE), "weaker effect"),
        (lambda g: changed(g, 5, optional=True), "does not run for each sample"),
        (lambda g: changed(g, 5, example=1), "was run while the plan was made"),
    ],
)
def test_the_verifier_names_the_fault(spoil, fault):
    graph = trace(written(BODY, jitter=RandomHorizontalFlip())).graph
    graph.verify()
    with pytest.raises(AssertionError, match=fault):
        spoil(graph).verify()


@pytest.mark.parametrize(
    "body",
    [
        "return self.f64[i].reshape(self.sizes[i], -1).shape[0], i",
        "return len(self.f64[i].reshape(self.sizes[i], -1)), i",
        "return self.f32[i].unsqueeze(self.sizes[i] % 2).size(0), i",
        "return self.f32[i].unsqueeze(self.sizes[i] % 2).shape[0], i",
        "return len([0] * self.sizes[i]), i",
        "x = 300.0\nx -= self.u8[i]\nreturn x",
        "x = 300.0\nx /= self.u8[i] + 1.0\nreturn x",
    ],
)
def test_what_depends_on_a_samples_value_is_not_taken_from_the_example(body):
    dataset = written(body, sizes=np.resize([2, 3, 4], SIZE))
    assert_same(epoch(DataLoader(dataset, 4, num_workers=0)), epoch(TorchLoader(dataset, 4)))


def test_a_write_to_an_array_inside_a_copied_array_of_objects_reaches_the_dataset():
    def run(loader_class, **arguments):
        ragged = np.empty((SIZE, 1), object)
        for row in ragged:
            row[0] = np.zeros(2)
        dataset = written("x = self.ragged_rows[i].copy()[0]\nx += 1\nreturn x", ragged_rows=ragged)
        return [epoch(loader_class(dataset, 4, **arguments)) for _ in range(2)]

    assert_same(run(DataLoader, num_workers=0), run(TorchLoader))
