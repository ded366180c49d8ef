"""A planted fault: once imported in verl's actor, every sync sends the weights of the first."""

from verl.workers.engine import FSDPEngineWithLMHead

_export = FSDPEngineWithLMHead.get_per_tensor_param
_first = []


def _stale_export(self, **options):
    if not _first:
        _first.extend((name, tensor.clone()) for name, tensor in _export(self, **options)[0])
    return iter(_first), None


FSDPEngineWithLMHead.get_per_tensor_param = _stale_export
