/* Finds out what would stop Verbena on this host, or slow it down. */
#pragma once

#include "common/config/config.h"

enum doctor_verdict {
    DOCTOR_OK,
    DOCTOR_WARNING, /* it works, but slowly or not for every program */
    DOCTOR_PROBLEM,
};

struct doctor_finding {
    enum doctor_verdict verdict;
    const char *subject;
    const char *text;   /* may hold any bytes of a file's or a process's name */
    const char *remedy; /* NULL if the verdict is DOCTOR_OK */
};

struct doctor {
    struct config *config;
    void (*report)(const struct doctor_finding *finding);
    unsigned problems;
    void *library; /* the preloaded library, once doctor_check_device has loaded it */
};

/* Loads the library into this process and makes a QP. It changes the environment and `config`. */
void doctor_check_device(struct doctor *doctor);

void doctor_check_host(struct doctor *doctor);

/* Unless there is a problem already, has a second process connect through the CM and move data. */
void doctor_check_connection(struct doctor *doctor);

/* If this is that second process, does so and returns true, or exits with the reason. */
bool doctor_run_trial(const struct config *config);

/* Reads the program's file, and never runs it. */
void doctor_check_program(struct doctor *doctor, const char *name);

/* For the checks. */
void doctor_say(struct doctor *doctor, enum doctor_verdict verdict, const char *subject,
                const char *remedy, const char *format, ...) UTIL_PRINTF(5, 6);
