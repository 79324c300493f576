/* An NVTX tool, loaded through NVTX_INJECTION64_PATH as Nsight Systems is. It writes a line for each push and pop. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CALLBACKS_TABLE = 1, DOMAIN_MODULE = 5, PUSH = 4, POP = 5, REGISTER_STRING = 10, CREATE_DOMAIN = 12 };

typedef struct {
    uint16_t version, size;
    uint32_t category;
    int32_t color_type;
    uint32_t color;
    int32_t payload_type, reserved;
    uint64_t payload;
    int32_t message_type;
    const char *message; /* The text itself, or the handle that register_string returned, which is the same here. */
} Attributes;

typedef struct {
    size_t size;
    int (*function_table)(int module, void ****table, unsigned *count);
} Callbacks;

static FILE *out;

static int push(void *domain, const Attributes *attributes) { return fprintf(out, "+%s\n", attributes->message) < 0; }
static int pop(void *domain) { return fputs("-\n", out) < 0; }
static void *register_string(void *domain, const char *text) { return strdup(text); }
static void *create_domain(const char *name) { return strdup(name); }

int InitializeInjectionNvtx2(const void *(*export_table)(uint32_t)) {
    const Callbacks *callbacks = export_table(CALLBACKS_TABLE);
    void ***table;
    unsigned count;
    if (!out && !(out = fopen(getenv("NVTX_LOG"), "w"))) return 0;
    if (!callbacks->function_table(DOMAIN_MODULE, &table, &count)) return 0;
    *table[PUSH] = push;
    *table[POP] = pop;
    *table[REGISTER_STRING] = register_string;
    *table[CREATE_DOMAIN] = create_domain;
    return 1;
}
