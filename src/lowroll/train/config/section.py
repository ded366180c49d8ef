"""The base of every section, and the types of value that several share."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from lowroll.utils.devices import device_name

PositiveInt = Annotated[int, Field(ge=1, le=2**31)]
NonNegativeInt = Annotated[int, Field(ge=0, le=2**31)]
PositiveFloat = Annotated[float, Field(gt=0)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
NonEmptyStr = Annotated[str, Field(min_length=1)]
StrList = Annotated[list[NonEmptyStr], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
StrOrList = NonEmptyStr | Annotated[list[NonEmptyStr], Field(min_length=1)]
# `auto` is settled as the settings are read, so that every rank and actor gets the same device.
DeviceName = Annotated[NonEmptyStr, AfterValidator(device_name)]


class ConfigSection(BaseModel):
    """A table of settings, which refuses unknown keys and values of another type."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, allow_inf_nan=False)
