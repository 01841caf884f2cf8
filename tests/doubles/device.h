/* What the doubles of the driver and of CUPTI share. */
#pragma once
#include <stdint.h>

/* Times are on CLOCK_REALTIME, as CUPTI's are by default. */
struct operation {
    const char *name; /* NULL for a copy. */
    uint64_t bytes, start, end;
    uint32_t device;
};

extern void (*double_on_operation)(const struct operation *);
/* `status` is NULL on entry. Only launches have a correlation id. A context starts with its device's number. */
extern void (*double_on_call)(uint32_t callback_id, const void *arguments, const int *status, void *context, uint32_t correlation);
extern int double_has_graphs, double_lacks_times;
extern long double_callbacks;
uint64_t double_now(void);
