"""Zstandard for commits and for the records in the index.

A small commit is mostly field names, which compression cannot learn from so few bytes. So both sides start from a
dictionary of typical records.
"""

import threading

import zstandard

# Both are part of the stored format: data can be read only with the very bytes that it was written with.
# The entropy tables that ZDICT_finalizeDictionary made for the text below, from small calls with random ids.
_TABLES = bytes.fromhex(
    "37a430ec5bb40d042910d092a403ffffffffff83eeff6949cb9fb427db2ca59452fe6700789094524a2925099014fbaa060793000000000a"
    "800b1837da000004004009050809a2098915a446c34002001288056140200840001000012a0500924402402a000000844fe10081e1c1482c"
    "1084c1606068b80ecd50890ea002000000010000000400000008000000"
)
# The commonest is last.
_TEXT = (
    b'{"type":"Elected","executor":"{"type":"Pruned","dropped":[{"type":"Carried","done":{"type":"Remembered","memos":[["'
    b'{"type":"Subscribed","handler":"","types":["call.succeeded"],"tool":null,"cursor":'
    b'{"type":"Decided","approved":true,"by":"","via":"app default","authority":"principal"}'
    b'{"type":"Rechecked","approver":"operator","expires_at":"call.awaiting-approval"'
    b'{"type":"Refused","state":"denied"{"type":"Released","why":"ended"{"type":"CancelRequested"'
    b'"call.progress",{"type":"Progressed","data":{"text":"'
    b'"call.failed","state":"failed","error":{"code":"tool-error","message":"","retryable":false,"ran":"yes"},'
    b'"declined":true,"detail":"","parent":"","after":"","once":"","claims":{"tenant":"","traceparent":"00-'
    b'"tool":"text-generation","models":["","model":{"provider":"","provenance":{"'
    b'"app":"default","principal":"user-","session":"chat-","tool":"","key":"'
    b'"effect":"read","repeatable":true,"timeout":60.0,"start_within":300.0,"max_output_bytes":524288}]}'
    b'[[0,"call.accepted call.queued",{"type":"Accepted","at":17,"call_id":"6","app":"","principal":"","session":"",'
    b'"tool":"","key":"","rule":"default","request_id":"}],[1,"call.running",{"type":"Started","at":17'
    b'}],[2,"call.succeeded",{"type":"Finished","at":17'
    b'{"position":17,"records":[{"type":"Finished","at":17,"call_id":"6","state":"succeeded","output":{"'
    b'}],"age":{"position":18,"records":[{"type":"Accepted","at":18,"call_id":"6","app":"default","principal":"'
    b'","session":"","tool":"","key":"","rule":"default","request_id":"","fingerprint":"","input":{"'
    b'},"version":"","effect":"write","repeatable":false,"timeout":60.0,"start_within":300.0,'
    b'"max_output_bytes":524288,"lane":"@session"},{"type":"Started","at":18,"call_id":"6","worker":"","instance":"'
    b'","version":""}],"age":'
)
_DICTIONARY = zstandard.ZstdCompressionDict(_TABLES + _TEXT, dict_type=zstandard.DICT_TYPE_FULLDICT)
_FORMAT = zstandard.FORMAT_ZSTD1_MAGICLESS
# From here on the dictionary saves about a hundredth of the bytes, and takes half as long again. A frame that was
# made without it is read with it all the same, as it starts from Zstandard's own repeat offsets.
_LARGE_BYTES = 16 * 1024


class _Codec(threading.local):
    """Each thread needs its own, since a Zstandard context is not thread-safe."""

    def __init__(self) -> None:
        parameters = zstandard.ZstdCompressionParameters(
            compression_level=1, format=_FORMAT, write_content_size=True, write_dict_id=False
        )
        self.compressor = zstandard.ZstdCompressor(dict_data=_DICTIONARY, compression_params=parameters)
        self.large_compressor = zstandard.ZstdCompressor(compression_params=parameters)
        self.decompressor = zstandard.ZstdDecompressor(dict_data=_DICTIONARY, format=_FORMAT)


_codec = _Codec()


def compress(data: bytes) -> bytes:
    return (_codec.compressor if len(data) < _LARGE_BYTES else _codec.large_compressor).compress(data)


def decompress(data: bytes) -> bytes:
    return _codec.decompressor.decompress(data)
