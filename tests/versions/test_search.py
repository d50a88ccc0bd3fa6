"""`versions.search`. OpenSearch is real; Elasticsearch's client talks to it through a bridge.

The bridge adds the header by which that client recognises its own server, and gives OpenSearch
the plain JSON media type. A scripted server checks both clients where OpenSearch is not installed.
"""

import asyncio
import contextlib
import json
import uuid
from urllib.parse import parse_qsl, urlsplit

import elasticsearch
import httpx
import opensearchpy
import pytest

from onceward import ConfigurationError, InvalidValue, NotFound, VersionConflict, aio
from onceward.versions import etag, if_match, search
from onceward.versions.search import create_once, update_document, version_of
from tests.support import processes
from tests.support.scripted import LOST, Scripted, reply

CLIENTS = {"opensearch": opensearchpy.OpenSearch, "elasticsearch": elasticsearch.Elasticsearch}
ASYNC_CLIENTS = {
    "opensearch": opensearchpy.AsyncOpenSearch,
    "elasticsearch": elasticsearch.AsyncElasticsearch,
}
REFUSED = (opensearchpy.TransportError, elasticsearch.ApiError, elasticsearch.TransportError)
thorough = pytest.mark.thorough


def answer(status, body):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    return reply(
        status, content, Content_Type="application/json", X_Elastic_Product="Elasticsearch"
    )


def debit(document):
    return {"balance": document["balance"] - 1}


@pytest.fixture(params=CLIENTS)
def brand(request):
    return request.param


@pytest.fixture
def url(brand, server, stack):
    real = server("opensearch").url
    if brand == "opensearch":
        return real
    plain = {"Content-Type": "application/json"}
    bridge, http = (stack.enter_context(each) for each in (Scripted(), httpx.Client(headers=plain)))

    def forward(request):
        response = http.request(request.method, real + request.target, content=request.body)
        return answer(response.status_code, response.content)

    bridge.usual = forward
    return bridge.url


@pytest.fixture
def client(brand, url):
    return CLIENTS[brand](url)


@pytest.fixture
def index():
    return uuid.uuid4().hex


def test_a_write_is_conditional_and_is_never_resent(brand, stack):
    peer = stack.enter_context(Scripted())
    hit = {"_index": "real", "_seq_no": 0, "_primary_term": 3, "_source": {"balance": 5, "a": 1}}
    client = CLIENTS[brand](peer.url)
    peer.script = [answer(200, hit), answer(200, {"real": {"mappings": {}}}), answer(200, hit)]
    update_document(client, "alias", 1, debit)
    assert peer.requests[1].target == "/real/_mapping"  # which the next calls need not read again
    for failure in (LOST, answer(502, {})):
        peer.script, peer.requests = [answer(200, hit), failure], []
        with pytest.raises(REFUSED):
            update_document(client, "alias", "a/b", debit, routing="r")
        read, write = peer.requests
    assert (
        read.target.replace("&_source_exclude_vectors=false", ""),
        urlsplit(write.target).path,
    ) == (
        "/alias/_doc/a%2Fb?routing=r",
        "/real/_doc/a%2Fb",
    )
    condition = {"if_seq_no": "0", "if_primary_term": "3", "routing": "r"}
    assert dict(parse_qsl(urlsplit(write.target).query)) == condition
    assert json.loads(write.body) == {"balance": 4, "a": 1}

    peer.script = [answer(200, hit), answer(409, {}), LOST, answer(200, hit), answer(200, hit)]
    assert update_document(client, "alias", 1, debit) == "3.0"  # reads keep the client's retries
    peer.script = [answer(201, {}), answer(409, {}), answer(404, {})]
    assert [create_once(client, "real", 1, {}) for _ in range(2)] == [True, False]
    with pytest.raises(NotFound):
        update_document(client, "real", 1, debit)


class Elasticsearch9(Scripted):
    """One document, served as Elasticsearch documents it from 9.2 on, or before."""

    def __init__(self):
        super().__init__()
        self.source, self.has_option = {"balance": 5, "title": "a"}, True
        self.vectors = {"embedding": [0.5], "_inference_fields": {"title": {}}}
        self.mapping = answer(200, {"i": {"mappings": {}}})
        self.usual = self.serve

    def serve(self, request):
        is_asked = "_source_exclude_vectors=false" in request.target
        if request.target.endswith("_mapping"):
            return self.mapping
        if is_asked and not self.has_option:
            reason = "request contains unrecognized parameter: [_source_exclude_vectors]"
            return answer(400, {"error": {"root_cause": [{"reason": reason}], "type": "illegal"}})
        source = self.source | (self.vectors if is_asked or not self.has_option else {})
        return answer(200, {"_index": "i", "_seq_no": 0, "_primary_term": 1, "_source": source})

    @property
    def written(self):
        return json.loads(self.requests[-1].body)


@pytest.fixture
def elastic(stack):
    return stack.enter_context(Elasticsearch9())


class OlderClient(elasticsearch.Elasticsearch):
    def get(self, *, index, id, routing=None):
        return super().get(index=index, id=id, routing=routing)


@pytest.mark.parametrize("kind", [elasticsearch.Elasticsearch, OlderClient])
def test_vectors_that_elasticsearch_leaves_out_by_default_are_kept(elastic, kind):
    update_document(kind(elastic.url), "i", 1, debit)
    assert elastic.written == {"balance": 4, "title": "a"} | elastic.vectors


async def test_the_async_client_keeps_vectors(elastic):
    async with elasticsearch.AsyncElasticsearch(elastic.url) as client:
        await aio.update_document(client, "i", 1, debit)
    assert elastic.written["embedding"] == [0.5]


def test_vectors_are_kept_through_an_upgrade_of_the_server(elastic, monkeypatch):
    monkeypatch.setattr(search, "_RECHECK_AFTER", 0)
    client = elasticsearch.Elasticsearch(elastic.url)
    for elastic.has_option in (False, True):
        update_document(client, "i", 1, debit)
        assert elastic.written["embedding"] == [0.5]


def test_changed_text_is_not_sent_with_its_old_embeddings(elastic):
    update_document(elasticsearch.Elasticsearch(elastic.url), "i", 1, lambda _: {"title": "b"})
    assert elastic.written == {"balance": 5, "title": "b", "embedding": [0.5]}


def test_nothing_is_written_unless_the_mapping_shows_it_to_be_safe(brand, elastic):
    client = CLIENTS[brand](elastic.url)
    mapping = {"_source": {"excludes": ["v"]}, "properties": {"v": {"type": "dense_vector"}}}
    elastic.mapping = answer(200, {"i": {"mappings": mapping}})
    with pytest.raises(InvalidValue, match="keeps v out of _source"):
        update_document(client, "i", 1, debit)
    elastic.mapping = answer(404, {})
    with pytest.raises(REFUSED):
        update_document(client, "i", 1, debit)
    elastic.mapping = answer(403, {})
    with pytest.raises(ConfigurationError, match=r"view_index_metadata.*check_mapping=False"):
        update_document(client, "i", 1, debit)
    update_document(client, "i", 1, debit, check_mapping=False)
    asyncio.run(aio.update_document(client, "i", 1, debit, check_mapping=False))
    with pytest.raises(ConfigurationError):
        asyncio.run(aio.update_document(client, "i", 1, debit))
    assert [request.method for request in elastic.requests].count("PUT") == 2


OLD, NEW = {"text": "a"}, {"text": "b", "vec": [1]}
CHUNKS = {
    "_source": {"excludes": ["chunks.vec"]},
    "properties": {"chunks": {"properties": {"text": {"type": "text"}, "vec": {"type": "float"}}}},
}


@pytest.mark.parametrize(
    ("fields", "is_safe"),
    [
        ({"chunks": [OLD, NEW]}, False),
        ({"chunks": [NEW, [OLD]]}, False),
        ({"chunks": OLD}, False),
        ({"chunks": []}, False),
        ({"chunks.vec": [1]}, False),
        ({"chunks": [NEW, OLD | {"vec": None}]}, True),
        ({"chunks": NEW}, True),
        ({"chunks": None}, True),
        ({"chunks": None, "chunks.vec": [1]}, True),
    ],
    ids=str,
)
def test_every_returned_object_must_have_the_field_that_is_kept_out(elastic, fields, is_safe):
    elastic.source, elastic.mapping = {"chunks": [OLD]}, answer(200, {"i": {"mappings": CHUNKS}})
    with contextlib.nullcontext() if is_safe else pytest.raises(InvalidValue, match="_source"):
        update_document(elasticsearch.Elasticsearch(elastic.url), "i", 1, lambda _: fields)
    assert (elastic.requests[-1].method == "PUT") is is_safe


@thorough
def test_adding_a_chunk_does_not_drop_the_vectors_of_the_others(client, index):
    client.indices.create(index=index, body={"mappings": CHUNKS})
    create_once(client, index, 1, {"chunks": [OLD | {"vec": [7]}]}, refresh=True)
    with pytest.raises(InvalidValue, match="every object"):
        update_document(client, index, 1, lambda d: {"chunks": [*d["chunks"], NEW]}, refresh=True)
    assert client.count(index=index, body={"query": {"term": {"chunks.vec": 7}}})["count"] == 1


@thorough
@pytest.mark.parametrize(
    "rules", [{"excludes": ["text.vec*", "all"]}, {"includes": ["balance", "text.title"]}], ids=str
)
def test_a_field_that_the_mapping_keeps_out_of_the_source_is_not_dropped(client, index, rules):
    text = {"title": {"type": "keyword", "copy_to": "all"}, "vector": {"type": "float"}}
    fields = {"text": {"properties": text}, "all": {"type": "keyword"}}
    client.indices.create(index=index, body={"mappings": {"_source": rules, "properties": fields}})
    whole = {"text": {"title": "a", "vector": [0.5]}}
    create_once(client, index, 1, {"balance": 2} | whole, refresh=True)
    with pytest.raises(InvalidValue, match=r"keeps text\.vector out of _source"):
        update_document(client, index, 1, debit)
    update_document(client, index, 1, lambda document: debit(document) | whole, refresh=True)
    terms = [{"term": term} for term in ({"text.vector": 0.5}, {"balance": 1}, {"all": "a"})]
    assert client.count(index=index, body={"query": {"bool": {"must": terms}}})["count"] == 1


@thorough
def test_an_index_without_a_source_is_refused(client, index):
    client.indices.create(index=index, body={"mappings": {"_source": {"enabled": False}}})
    create_once(client, index, 1, {"balance": 2})
    with pytest.raises(ConfigurationError, match="no _source"):
        update_document(client, index, 1, debit)


def test_the_wrong_client(brand):
    for client, cause in ((ASYNC_CLIENTS[brand]("http://127.0.0.1:1"), "aio"), ("url", "not str")):
        with pytest.raises(ConfigurationError, match=cause):
            create_once(client, "index", 1, {})


@thorough
def test_create_once(client, index):
    assert [create_once(client, index, 7, {"balance": n}) for n in (1, 2)] == [True, False]
    with pytest.raises(REFUSED):
        create_once(client, index, 8, {"balance": "not a number"})
    assert client.get(index=index, id="7")["_source"] == {"balance": 1}


@thorough
def test_a_conflict_and_an_expected_version(client, index):
    def interfering(document):
        seen.append(document["balance"])
        if len(seen) % 3:
            update_document(client, index, 1, debit)
        return debit(document)

    create_once(client, index, 1, {"balance": 10, "owner": "ann"})
    seen, first = [], version_of(client.get(index=index, id="1"))
    latest = update_document(client, index, 1, interfering)
    assert seen == [10, 9, 8]
    with pytest.raises(VersionConflict, match="not the expected"):
        update_document(client, index, 1, debit, expect=first)
    with pytest.raises(VersionConflict, match="expect=None"):
        update_document(client, index, 1, debit, expect=None)
    update_document(client, index, 1, debit, expect=if_match(etag(latest)))
    with pytest.raises(VersionConflict, match="2 attempts"):
        update_document(client, index, 1, interfering, attempts=2)
    with pytest.raises(InvalidValue):
        update_document(client, index, 1, lambda document: document.update(balance=0))
    with pytest.raises(NotFound):
        update_document(client, index, 2, debit)
    assert client.get(index=index, id="1")["_source"] == {"balance": 4, "owner": "ann"}


def debit_ten(_, start, brand, url, index):
    client = CLIENTS[brand](url)
    start()
    is_creator = create_once(client, index, 1, {"balance": 100})
    return is_creator, [update_document(client, index, 1, debit) for _ in range(10)]


@thorough
def test_eight_processes_on_one_document(brand, url, client, index):
    create_once(client, index, 0, {})
    creators, versions = zip(*processes.together(debit_ten, 8, brand, url, index), strict=True)
    assert (sum(creators), len({each for some in versions for each in some})) == (1, 80)
    assert client.get(index=index, id="1")["_source"] == {"balance": 20}


@thorough
async def test_the_async_twins(brand, url, client, index):
    async with ASYNC_CLIENTS[brand](url) as awaited:
        created = [await aio.create_once(c, index, 1, {"balance": 10}) for c in (awaited, client)]
        await asyncio.gather(
            *(aio.update_document(c, index, 1, debit) for c in [awaited, client] * 4)
        )
    assert (created, client.get(index=index, id="1")["_source"]) == ([True, False], {"balance": 2})
