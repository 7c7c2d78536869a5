/* Reports for a person. */
#pragma once

#include <stdio.h>

#include "watch/report/finding.h"

void report_print_finding(FILE *out, const struct report_finding *finding);

/* Prints `label` and `text` as a paragraph, whose later lines are indented further. */
void report_print_paragraph(FILE *out, const char *label, const char *text);

/* Each rule's name, severity and mistake, and where it works. */
void report_print_rules(FILE *out);
