/* Big-endian fields at fixed places in a CDB, a parameter list or a PDU header. */
#pragma once

#include <stdint.h>

static inline uint16_t scsi_get16(const uint8_t *at)
{
    return (uint16_t)(at[0] << 8 | at[1]);
}

static inline uint32_t scsi_get24(const uint8_t *at)
{
    return (uint32_t)at[0] << 16 | scsi_get16(at + 1);
}

static inline uint32_t scsi_get32(const uint8_t *at)
{
    return (uint32_t)scsi_get16(at) << 16 | scsi_get16(at + 2);
}

static inline uint64_t scsi_get64(const uint8_t *at)
{
    return (uint64_t)scsi_get32(at) << 32 | scsi_get32(at + 4);
}

static inline void scsi_put16(uint8_t *at, uint16_t value)
{
    at[0] = (uint8_t)(value >> 8);
    at[1] = (uint8_t)value;
}

static inline void scsi_put24(uint8_t *at, uint32_t value)
{
    at[0] = (uint8_t)(value >> 16);
    scsi_put16(at + 1, (uint16_t)value);
}

static inline void scsi_put32(uint8_t *at, uint32_t value)
{
    scsi_put16(at, (uint16_t)(value >> 16));
    scsi_put16(at + 2, (uint16_t)value);
}

static inline void scsi_put64(uint8_t *at, uint64_t value)
{
    scsi_put32(at, (uint32_t)(value >> 32));
    scsi_put32(at + 4, (uint32_t)value);
}
