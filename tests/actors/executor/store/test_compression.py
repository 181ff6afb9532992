import random

import pytest

from toolbus_actors.executor.store.compression import compress, decompress

RECORD = b'{"type":"Finished","at":17.5,"call_id":"6%x","state":"succeeded","output":{"aaaa":"abababab"}},'


@pytest.mark.parametrize("size", [0, 1, 300, 16 * 1024 - 1, 16 * 1024, 16 * 1024 + 1, 3_000_000])
def test_data_of_any_size_is_read_back_with_the_one_dictionary(size):
    chance = random.Random(size)
    records = b"".join(RECORD % chance.getrandbits(32) for _ in range(size // 80 + 1))
    for data in (records[:size], chance.randbytes(size), b"a" * size, (b"abcd" * size)[:size]):
        assert decompress(compress(data)) == data
