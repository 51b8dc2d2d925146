from tensmith.api.digests import CHUNK_BYTES, digest_bytes, digest_file


def test_every_chunk_and_their_order_count(tmp_path):
    zeros, ones = bytes(CHUNK_BYTES), b"\1" * CHUNK_BYTES
    contents = [b"", zeros, zeros + b"\0", zeros + b"\1", zeros + ones, ones + zeros]
    assert len(set(map(digest_bytes, contents))) == len(contents)
    for content in contents:
        (tmp_path / "file").write_bytes(content)
        assert digest_file(tmp_path / "file") == digest_bytes(content)
