"""The former name of `details`."""

from opparity._store.details import RunDetails, open_details

Survey = RunDetails
open_survey = open_details
