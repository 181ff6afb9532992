import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from toolbus_actors.runtime.handshake import Address, Refused, ServerInfo, address_of
from toolbus_actors.runtime.protocol import Notice, ProtocolError, Reader, publication, subscription

# Bodies that look like the protocol itself are the ones that could fool a parser.
BODIES = st.lists(st.sampled_from([b"\r\n", b"MSG a 1 2", b"PING", b"NATS/1.0 503", b"\xff", b" ", b"x"])).map(b"".join)
HEAD = b"NATS/1.0\r\nName: value\r\n\r\n"


def read(*pieces):
    heard = []
    reader = Reader({"1": lambda *message: heard.append(message)}, heard.append)
    for piece in pieces:
        reader.feed(piece)
    return heard


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from(["", "re.ply"]), st.booleans(), BODIES), max_size=5), st.integers(1, 80))
def test_messages_are_read_alike_wherever_the_stream_is_cut(messages, step):
    stream, expected = b"", []
    for reply, has_headers, body in messages:
        address = f"a.b 1 {reply}".strip().encode()
        if has_headers:
            stream += b"HMSG %b %d %d\r\n%b%b\r\n" % (address, len(HEAD), len(HEAD + body), HEAD, body)
        else:
            stream += b"MSG %b %d\r\n%b\r\n" % (address, len(body), body)
        stream += b"MSG unsubscribed 2 3\r\nold\r\nPING\r\n"
        expected += [("a.b", reply, body), "PING"]
    assert read(*(stream[at : at + step] for at in range(0, len(stream), step))) == expected


def test_a_status_is_an_empty_body_that_says_what_happened():
    head = b"NATS/1.0 408 No Flow Response\r\nOther: 1\r\n\r\n"
    [(_, _, body)] = read(b"HMSG a 1 %d %d\r\n%b\r\n" % (len(head), len(head), head))
    assert isinstance(body, Notice)
    assert (body, body.code, body.description) == (b"", "408", "No Flow Response")


@pytest.mark.parametrize("line", [b"MSG a", b"MSG a 1 many", b"MSG a 1 -9", b"HMSG a 1 9 3", b"MSG a 1 9999999999"])
def test_a_message_whose_size_makes_no_sense_ends_the_reading(line):
    with pytest.raises(ProtocolError):
        read(line + b"\r\nabc\r\n")


def test_a_line_without_end_is_not_kept_for_ever():
    with pytest.raises(ProtocolError):
        read(*[b"x" * 400_000] * 3)


@pytest.mark.parametrize("text", ["a b", "a\tb", "a 0\r\n\r\nPUB other", "a\n", "\ud800"])
def test_text_in_an_address_or_header_cannot_become_a_command(text):
    for subject, reply, headers in [(text, "", None), ("a", text, None), ("a", "", {"Name": f"{text}\r\nOther: 1"})]:
        with pytest.raises(ValueError):
            publication(subject, reply, b"", headers, 100)
    with pytest.raises(ValueError):
        subscription(text, "", "1")


def test_a_url_may_leave_out_its_scheme_and_port():
    assert address_of("bus.example") == Address("bus.example", 4222, tls=False)
    assert address_of("TLS://user:secret@[::1]:7") == Address("::1", 7, tls=True)
    for url in ("", "http://bus.example", "nats://bus.example:port", "nats://:4222", "nats://a..b"):
        with pytest.raises(Refused):
            address_of(url)


def test_a_release_candidate_has_the_numbers_of_its_release():
    assert ServerInfo(version="2.15.0-RC.1").release == (2, 15, 0)
