/*
 * libverbena-wire: parses and builds the headers of InfiniBand, RoCE, iWARP and iSER.
 *
 * No function does I/O, allocates or keeps state of its own, so all may be called from any thread.
 * A parser fills in a plain struct in host byte order, whose pointers point into the caller's
 * bytes. A builder writes into the caller's buffer and returns the number of bytes that it wrote.
 */
#pragma once

#include <verbena/wire/base.h>
#include <verbena/wire/cm.h>
#include <verbena/wire/frame.h>
#include <verbena/wire/ib.h>
#include <verbena/wire/icrc.h>
#include <verbena/wire/iser.h>
#include <verbena/wire/iwarp.h>
#include <verbena/wire/route.h>
#include <verbena/wire/sflow.h>
