/* Reports for a person. */
#pragma once

#include <stdio.h>

#include "watch/report/finding.h"

void report_print_finding(FILE *out, const struct report_finding *finding);

/* Each rule's name, severity and mistake, and where it works. */
void report_print_rules(FILE *out);
