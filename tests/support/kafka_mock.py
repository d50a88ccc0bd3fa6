"""Hosts librdkafka's mock cluster. Prints its address, then makes each call that stdin names."""

import ctypes
import json
import sys
from pathlib import Path

import confluent_kafka

(path,) = Path(confluent_kafka.__file__).parent.parent.glob("confluent_kafka.libs/librdkafka*")
kafka = ctypes.CDLL(str(path))
for maker in (kafka.rd_kafka_conf_new, kafka.rd_kafka_new, kafka.rd_kafka_mock_cluster_new):
    maker.restype = ctypes.c_void_p
kafka.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p

settings = ctypes.c_void_p(kafka.rd_kafka_conf_new())
kafka.rd_kafka_conf_set(settings, b"log_level", b"0", None, 0)
host = ctypes.c_void_p(kafka.rd_kafka_new(0, settings, None, 0))
cluster = ctypes.c_void_p(kafka.rd_kafka_mock_cluster_new(host, 1))
kafka.rd_kafka_mock_group_initial_rebalance_delay_ms(cluster, 0)
print(kafka.rd_kafka_mock_cluster_bootstraps(cluster).decode(), flush=True)

for line in sys.stdin:
    name, *given = json.loads(line)
    arguments = [each.encode() if isinstance(each, str) else each for each in given]
    if name == "push_request_errors_array":
        api, *codes = arguments
        arguments = [api, ctypes.c_size_t(len(codes)), (ctypes.c_int * len(codes))(*codes)]
    getattr(kafka, f"rd_kafka_mock_{name}")(cluster, *arguments)
    print(flush=True)
