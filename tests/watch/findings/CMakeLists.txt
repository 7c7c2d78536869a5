verbena_unit_test(findings SOURCES test_findings.c USES findings)
