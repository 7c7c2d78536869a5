#include <stdarg.h>
#include <stdio.h>

#include "cli/doctor/doctor.h"

void doctor_say(struct doctor *doctor, enum doctor_verdict verdict, const char *subject,
                const char *remedy, const char *format, ...)
{
    char text[PATH_MAX + 512];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    doctor->problems += verdict == DOCTOR_PROBLEM;
    doctor->report(&(struct doctor_finding){verdict, subject, text, remedy});
}
