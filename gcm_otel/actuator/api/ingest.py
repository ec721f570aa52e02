"""`POST /v1/logs`: OTLP/HTTP, from agents or from any collector in between."""

import logging

from aiohttp import web
from google.protobuf import json_format
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse

from gcm_otel.actuator.access import Right
from gcm_otel.actuator.api.routing import Call, Route, respond
from gcm_otel.actuator.bisections import trigger
from gcm_otel.actuator.bisections.model import FailedJob
from gcm_otel.actuator.errors import Malformed, Refusal, UnsupportedType
from gcm_otel.actuator.jobs import JobReport, check_job_sizes, read_job, take_jobs
from gcm_otel.actuator.reports import Report, read_report, take_reports
from gcm_otel.actuator.topics import answer_notes, rows_read
from gcm_otel.events import REPLY_TYPE, Reply
from gcm_otel.otlp.decode import decode_logs

log = logging.getLogger(__name__)

PROTOBUF, JSON = "application/x-protobuf", "application/json"


async def ingest(call: Call) -> web.Response:
    """Take heartbeats, alerts, repair requests and job records as OTLP logs. Others are ignored.

    A bad record among good ones is a partial success. If all are bad, the call is refused.
    """
    content_type = call.request.content_type
    if content_type not in (PROTOBUF, JSON):
        raise UnsupportedType(f"Content-Type must be {PROTOBUF} or {JSON}")
    try:
        records = decode_logs(await call.body(), content_type == JSON)
    except ValueError as error:
        raise Malformed(str(error)) from None
    check_job_sizes(event for _, event in records)
    reports: list[Report] = []
    jobs: list[JobReport] = []
    failures: list[tuple[str, FailedJob]] = []
    refusals: list[Refusal] = []
    for resource, event in records:
        try:
            if report := read_report(resource, event):
                call.cluster(report.cluster, report.payload.node)
                if not report.is_from_outside:
                    await call.site.check_node(report.cluster, report.payload.node)
                reports.append(report)
            elif (job := read_job(resource, event)) and job.nodes:
                for node in job.nodes:
                    call.cluster(job.cluster, node)
                jobs.append(job)
                if failure := trigger.failed_job(job, event):
                    failures.append((job.cluster, failure))
        except Refusal as refusal:
            refusals.append(refusal)
    if refusals and not (reports or jobs):
        raise refusals[0]
    reply = Reply(rejected=len(refusals), error=str(refusals[0]) if refusals else "")
    if refusals:
        log.warning("refused %d records from %s: %s", reply.rejected, call.caller.name, reply.error)
    if reports:
        clusters = call.site.clusters
        reply.outcomes, reply.notes = await call.site.database.write(
            lambda db: (take_reports(db, clusters, reports), answer_notes(db, clusters, reports)),
            rows_read(reports),
        )
    if jobs:
        await call.site.database.write(lambda db: take_jobs(db, jobs))
    if failures:
        known, by = call.site.clusters, call.caller.name
        await call.site.database.write(
            lambda db: [trigger.hear(db, known[name], failure, by) for name, failure in failures]
        )
    if REPLY_TYPE in call.request.headers.get("Accept", ""):
        return respond(reply, content_type=REPLY_TYPE)
    response = ExportLogsServiceResponse()
    if refusals:
        response.partial_success.rejected_log_records = reply.rejected
        response.partial_success.error_message = reply.error
    if content_type == JSON:
        return respond(json_format.MessageToDict(response))
    return web.Response(body=response.SerializeToString(), content_type=PROTOBUF)


_OTLP = {PROTOBUF: bytes, JSON: dict}
_REPLIES = _OTLP | {REPLY_TYPE: Reply}
ROUTES = [Route("POST", "/v1/logs", Right.REPORT, ingest, body=_OTLP, returns=_REPLIES)]
