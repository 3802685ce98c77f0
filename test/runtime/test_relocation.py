"""How a captured program is made to run on other buffers. None of this needs a GPU."""

import ctypes
import random
from unittest import mock

import pytest

from torch_xla_lite.compiler.replays import obstacle_in, pads_in
from torch_xla_lite.core import bindings

GPU, SIZE, ODD = 0x48EA000000, 4096, 512 * 4097
FIRST = [GPU, SIZE, GPU + 512, SIZE, GPU + (1 << 30), SIZE]  # Placeholders overlap.
SECOND = [GPU + ODD, SIZE, GPU + 512 + ODD + 1024, SIZE, GPU + (1 << 31), SIZE]


def relocations(first, second):
    found = bindings.relocations(FIRST, SECOND, first, second)
    return list(zip(found[::3], found[1::3], found[2::3], strict=True))


def arguments(extents, pointers):
    return [7 if x is None else extents[2 * x[0]] + x[1] for x in pointers]


def test_a_pointer_belongs_to_the_buffer_that_it_has_moved_with():
    pointers = [(0, 600), None, (1, 88), (2, 0), (2, SIZE), (0, -64)]
    found = relocations(arguments(FIRST, pointers), arguments(SECOND, pointers))
    assert found == [(8 * place, *x) for place, x in enumerate(pointers) if x]


def test_a_pointer_may_stand_between_two_words():
    words = [[ctypes.c_int64(x[0] << 32 | 5).value, x[0] >> 32] for x in (FIRST, SECOND)]
    assert relocations(*words) == [(4, 0, 0)]


def test_a_constants_address_and_the_hosts_are_left_alone():
    objects = [ctypes.create_string_buffer(b"x", 64) for _ in range(2)]
    assert relocations(*([GPU - (1 << 24), ctypes.addressof(x)] for x in objects)) == []


@pytest.mark.parametrize("encode", [lambda x: x >> 4, lambda x: x << 8 | 3, lambda x: x | 3 << 56])
def test_an_address_in_another_form_is_refused(encode):
    with pytest.raises(RuntimeError, match="address in an unknown form"):
        relocations([encode(FIRST[0]), 0], [encode(SECOND[0]), 0])


@pytest.mark.parametrize("field", [0x3F800000 << 32, 0])  # Both stand so in libraries' kernels.
def test_padding_that_holds_half_of_an_old_pointer_is_left_alone(field):
    assert relocations([field | FIRST[0] % 2**32], [field | SECOND[0] % 2**32]) == []


def test_a_buffer_that_has_not_moved_proves_nothing():
    with pytest.raises(RuntimeError, match="same address in both captures"):
        bindings.relocations(FIRST, FIRST, [GPU], [GPU])


@pytest.mark.parametrize("seed", range(20))
def test_each_result_reaches_its_buffer_though_others_lie_there(seed):
    draw, count = random.Random(seed), 6
    places = draw.sample([(x, 0) for x in range(count)] + [(count, 0), (count, 512)], count)
    memory = {place: result for result, place in enumerate(places)}
    moves = [word for result, place in enumerate(places) for word in (*place, result, 0, 512)]
    *ordered, scratch = bindings.order_moves(count, 1024, moves)
    for move in zip(*[iter(ordered)] * 5, strict=True):
        assert move[2] < count or 1024 <= move[3] <= scratch - 512
        memory[move[2:4]] = memory[move[:2]]
    assert [memory[result, 0] for result in range(count)] == list(range(count))


@pytest.mark.parametrize(
    ("line", "obstacle"),
    [
        ('%a = f32[] custom-call(%b), custom_call_target="__cublas$lt$matmul"', None),
        ('%a = () while(%b), backend_config={"known_trip_count":{"n":"12"}}', None),
        ('%a = () while(%b), backend_config={"known_trip_count":{"n":"99999"}}', "long loop"),
        ("%a = () while(%b), condition=%c", "depends on data"),
        ("%a = f32[] conditional(%p, %b, %c)", "has a conditional"),
        ('%a = f32[] custom-call(%b), custom_call_target="cusolver_getrf_ffi"', "calls cusolver"),
    ],
)
def test_what_waits_for_the_gpu_is_not_captured(line, obstacle):
    found = obstacle_in(line)
    assert obstacle in found if obstacle else found is None


@pytest.mark.parametrize(("most", "kept"), [(9, [70]), (4, [70]), (3, [10, 20, 90])])
def test_only_the_pad_in_the_scratchs_place_is_kept(most, kept):
    pads = (mock.Mock(unsafe_buffer_pointer=lambda x=x: x) for x in (10, 20, 90, 70, 60))
    found = pads_in([range(0, 10), range(50, 80)], pads.__next__, most)
    assert [pad.unsafe_buffer_pointer() for pad in found] == kept
