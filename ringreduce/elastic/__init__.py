"""Training that carries on when workers are lost or added. Only these names are public."""

from ringreduce.core.errors import HostsUpdatedInterrupt
from ringreduce.elastic.loop import run
from ringreduce.elastic.objects import ObjectState
from ringreduce.elastic.sampler import ElasticSampler
from ringreduce.elastic.state import State

__all__ = ["ElasticSampler", "HostsUpdatedInterrupt", "ObjectState", "State", "run"]
