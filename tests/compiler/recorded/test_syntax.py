"""Rewritten code does what the original does, under each runtime."""

import sys
import traceback
import warnings

import cv2
import pytest
from recording import assert_like_plain, dataset_of, is_kept_whole, loader_for, lookups
from support import pixels, settle

ABOVE = """
Pair = collections.namedtuple("Pair", "first second")
class Base:
    scale = 2
    def __init__(self, k): self.__hidden = k
    def hidden(self): return self.__hidden
    @property
    def twice(self): return self.hidden() * self.scale
    @staticmethod
    def flip(a): return a[::-1]
    @classmethod
    def make(cls, k): return cls(k + 1)
class Child(Base):
    def hidden(self): return super().hidden() + 1
    def __getattr__(self, name): return len(name)
    def __call__(self, a, *rest, by=1, **options): return a * by + len(rest) + len(options)
    def __getitem__(self, k): return k * self.twice
    def __len__(self): return 3
    def __iter__(self): yield from (1, 2)
def decorated(f):
    @functools.wraps(f)
    def wrapper(*args, **options): return f(*args, **options)
    return wrapper
@decorated
def rows(a, /, step=2, *, first=0):
    for row in a[first::step]:
        yield row.sum()
def factorial(n): return n * factorial(n - 1) if n else 1
"""
# `a` is an image from a file, and so is a handle where the sample draws.
BODIES = {
    "branches": "return a.sum() if i % 2 and not i > 3 or i == 0 else -int(a[0, 0, 0])",
    "comparisons": "return 0 < i < a.shape[0] <= 99, a is None, a is not a, 3 not in a.shape",
    "and, or": "return (None or a).shape, (i and a[0] is None) or 'no'",
    "loops": """
        total, k = 0, 0
        for n, (row, other) in enumerate(zip(a, a[::-1])):
            if n == 1: continue
            if n > 3: break
            total += int(row[0, 0]) - int(other[1, 1])
        else: total = None
        while k < i: k += 2
        return total, k""",
    "comprehensions": """
        return ([int(a[y, x, 0]) for y in range(2) for x in range(3) if x != y],
                {k: a[k].max() for k in (1, 2)}, sorted({int(v) for v in a[0, :, 0]}),
                sum(a[k].min() for k in range(3)), [(b := a[k], b.sum())[1] for k in (0, 1)])""",
    "unpacking": """
        (h, w, c), *rest = a.shape, 1, 2
        x, y = a[0], a[1]
        x, y = y, x
        p = q = a + 1
        return h, w, c, rest, [*x[0]], {**{'k': y}}, p is q""",
    "handlers": """
        try: a[99]
        except (KeyError, IndexError) as error: text = str(error)
        else: text = ''
        finally: b = a * 2
        try: raise ValueError(i) from None
        except ValueError as error: return text, b, error.args""",
    "with": """
        with open(self.path, 'rb') as file, contextlib.suppress(KeyError):
            head = file.read(4)
            {}[0]
        return head, a""",
    "stores": """
        d, l = {}, [0, 1, 2]
        d['a'] = l[0] = a[0]
        l[1:] = [5]; l[1] += i; d['n']: int = 3
        a[0] = 0; a[1, :2] //= 2; a += 1
        del d['n'], l[0]
        return d['a'].copy(), l, a""",
    "strings": "return f'{i:03d} {a.shape!r:>{12 + i}} {a[0, 0]}' + '%s' % (a.dtype,)",
    "closures": """
        def shifted(by=a[0, 0, 0]): return a + by
        count = 0
        def bump():
            nonlocal count
            count += 1
        bump(), bump()
        return shifted(), count, sorted(range(4), key=lambda k: a[0, k, 0]), (lambda: i)()""",
    "generators and decorators": "return list(rows(a, first=1)), factorial(i)",
    "classes": """
        c = Child.make(i)
        c.extra = a
        special = c(a, 1, by=2, z=0), c[2], len(c), [*c], bool(c)
        return c.twice, c.flip(c.extra).copy(), c.abc, special""",
    "named tuples": "p = Pair(a, second=i); return p.first, p[1]",
    "partial and map": "return list(map(functools.partial(np.multiply, a[0]), (1, 2)))",
    "match": """
        match [i, a.shape]:
            case [0, _]: return 'first'
            case [n, (h, *_)] if n % 2: return h
            case _: return a""",
    "imports": "import os.path as p; from math import exp; return p.basename(self.path), exp(i), a",
    "assert": "assert a.ndim == 3, a.shape; return ~a, -i, +i",
}
if sys.version_info >= (3, 11):
    BODIES["except*"] = "n = 0\ntry: a[99]\nexcept* IndexError: n = 1\nreturn n, a"
if sys.version_info >= (3, 12):
    BODIES["type parameters"] = "type T = int\ndef same[U](x: U) -> U: return x\nreturn same(a)"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("syntax") / "image.png")
    cv2.imwrite(path, pixels(40, 50, 3))
    settle()
    return path


def reading(body, path, first=""):
    lines = [line[8:] if line[:8].isspace() else line for line in body.strip("\n").splitlines()]
    return dataset_of("\n".join(["a = cv2.imread(self.path)", first, *lines]), ABOVE, path=path)


@pytest.mark.parametrize("name", BODIES)
def test_a_deterministic_sample_is_kept_whole(name, path):
    loader = assert_like_plain(reading(BODIES[name], path))
    assert is_kept_whole(loader), str(loader.explain())


@pytest.mark.parametrize("name", BODIES)
def test_a_random_sample_keeps_its_start(name, path):
    loader = assert_like_plain(reading(BODIES[name], path, "i += random.randint(0, 1)"))
    assert lookups(loader)[0] and not lookups(loader)[1]


@pytest.mark.parametrize("first", ["", "random.random()"])
def test_a_traceback_shows_the_users_lines(first, path):
    body = "try: pass\nexcept OSError: pass\nb = (a\n  .reshape(7))\nreturn b"
    with pytest.raises(ValueError, match="reshape") as caught:
        list(loader_for(reading(body, path, first)))
    own = [each for each in traceback.extract_tb(caught.tb) if each.name == "__getitem__"]
    assert [each.line for each in own if each.filename.startswith("<rec")] == [".reshape(7))"]


def test_prints_and_warnings_happen_in_every_epoch(path, capsys):
    for body in ("print(i); return a", "warnings.warn(str(i)); return a", "return 1 / (a * 0)"):
        loader = loader_for(reading(body, path))
        for _ in range(3):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                list(loader)
            assert len(caught) + len(capsys.readouterr().out.split()) == 6, [
                (w.filename[-9:], w.lineno, str(w.message)[:20]) for w in caught
            ]


def test_an_ignored_warning_is_given_once_it_is_no_longer_ignored(path):
    loader = loader_for(reading("return 1 / (a * 0)", path))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        list(loader), list(loader)
        assert is_kept_whole(loader)
        warnings.simplefilter("error")
        with pytest.raises(RuntimeWarning):
            list(loader)


def test_nothing_of_the_users_is_changed(path):
    dataset = reading(BODIES["classes"], path, "random.random()")
    owners = [
        dataset.namespace,
        vars(dataset),
        vars(type(dataset)),
        vars(dataset.namespace["Child"]),
    ]
    before, filters = [dict(each) for each in owners], list(warnings.filters)
    code = type(dataset).__getitem__.__code__
    assert_like_plain(dataset)
    assert [dict(each) for each in owners] == before and warnings.filters == filters
    assert type(dataset).__getitem__.__code__ is code


@pytest.mark.parametrize("sees", ["locals()['a']", "eval('a')", "vars()['a']"])
def test_code_that_sees_its_variables_is_not_rewritten(sees, path):
    assert_like_plain(reading(f"return {sees}", path, "random.random()"))
