/* A fake libdcgm that stands for the host engine too, and opens no socket.
 * Each call reads the file `state` beside the library: see fake_dcgm.py for its rows. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

typedef unsigned uint;
typedef struct { uint kind, id; } Entity;
typedef union { int64_t i; double d; char s[4096]; } Value;
typedef struct { uint version; uint16_t field; short type; int status; int64_t ts; Value value; } V1;
typedef struct {
    uint version; Entity entity; uint16_t field; short type; int status; uint unused;
    int64_t ts; Value value;
} V2;
typedef struct { uint system, health; char message[1024]; uint code; Entity entity; } Incident;
typedef struct { uint version, overall, count; Incident incidents[]; } Health;
typedef struct { Entity entity, parent; char uuid[128]; uint gpu, gi, ci, profile, slices; } Node;
typedef struct { uint version, count; Node nodes[]; } Tree;
typedef struct { char tag; long long n[6]; char text[128]; } Row;

static Row rows[4096];
static int row_count, groups, field_groups;
static long long connected_to;
static struct { int count; Entity members[64]; } group[64];
static struct { int count; uint16_t ids[128]; } field_group[64];
static char watched[6][128][2048];

#define EACH(t) for (Row *r = rows; r < rows + row_count; r++) if (r->tag == t)
#define ENTER do { int status = enter(__func__); if (status) return status; } while (0)

static FILE *beside(const char *name, const char *mode) {
    Dl_info self;
    char path[4096];
    dladdr(rows, &self);
    int folder = strrchr(self.dli_fname, '/') - self.dli_fname;
    snprintf(path, sizeof path, "%.*s/%s", folder, self.dli_fname, name);
    return fopen(path, mode);
}

static int enter(const char *call) {
    FILE *file = beside("state", "r");
    Row *w = rows;
    while (fscanf(file, " %c %lld %lld %lld %lld %lld %lld %127[^\n]", &w->tag, w->n, w->n + 1,
                  w->n + 2, w->n + 3, w->n + 4, w->n + 5, w->text) == 8) w++;
    fclose(file);
    row_count = w - rows;
    EACH('f') if (!strcmp(r->text, call)) {
        while (r->n[0] == 1) pause();
        if (r->n[0] == 2) abort();
        return r->n[0];
    }
    EACH('e') {
        if (!strcmp(call, "dcgmConnect_v2")) connected_to = r->n[0];
        if (!r->n[0] || connected_to != r->n[0]) return -21;
    }
    return 0;
}

int dcgmInit(void) { return 0; }
const char *errorString(int code) { return "the fake says no"; }

int dcgmConnect_v2(const char *address, uint *options, uintptr_t *handle) {
    FILE *log = beside("connections", "a");
    fprintf(log, "%s persist=%u unix=%u\n", address, options[1], options[3]);
    fclose(log);
    ENTER;
    *handle = 1;
    return 0;
}

int dcgmGetAllDevices(void *handle, uint *ids, uint *count) {
    ENTER;
    *count = 0;
    EACH('g') ids[(*count)++] = r->n[0];
    return 0;
}

int dcgmGetGpuInstanceHierarchy(void *handle, Tree *tree) {
    ENTER;
    tree->count = 0;
    EACH('m') tree->nodes[tree->count++] =
        (Node){{r->n[0], r->n[1]}, {r->n[2], r->n[3]}, .gi = r->n[4], .ci = r->n[5]};
    return 0;
}

int dcgmGroupCreate(void *handle, int type, const char *name, uintptr_t *id) {
    ENTER;
    *id = ++groups;
    return 0;
}

int dcgmGroupAddEntity(void *handle, uintptr_t id, uint kind, uint entity) {
    if (group[id].count == 64) return -24;
    group[id].members[group[id].count++] = (Entity){kind, entity};
    return 0;
}

int dcgmFieldGroupCreate(void *handle, int count, uint16_t *ids, const char *name, uintptr_t *id) {
    ENTER;
    if (count < 1 || count > 128) return -1;
    *id = ++field_groups;
    field_group[*id].count = count;
    memcpy(field_group[*id].ids, ids, count * sizeof *ids);
    return 0;
}

int dcgmWatchFields(void *handle, uintptr_t g, uintptr_t f, int64_t period, double age, int keep) {
    ENTER;
    for (int i = 0; i < field_group[f].count; i++)
        EACH('r') if (r->n[0] == field_group[f].ids[i]) return r->n[1];
    for (Entity *e = group[g].members; e < group[g].members + group[g].count; e++)
        for (int i = 0; i < field_group[f].count; i++)
            watched[e->kind][e->id][field_group[f].ids[i]] = 1;
    return 0;
}

int dcgmUpdateAllFields(void *handle, int wait) { ENTER; return 0; }
int dcgmHealthSet(void *handle, uintptr_t g, uint mask) { ENTER; return 0; }

int dcgmEntitiesGetLatestValues(void *handle, Entity *entities, uint count, uint16_t *ids,
                                uint fields, uint flags, V2 *out) {
    ENTER;
    struct timeval now;
    gettimeofday(&now, NULL);
    for (Entity *e = entities; e < entities + count; e++)
        for (uint i = 0; i < fields; i++, out++) {
            *out = (V2){.entity = *e, .field = ids[i], .type = 'i', .status = -16};
            if (!watched[e->kind][e->id][ids[i]]) continue;
            out->status = 0;
            out->value.i = 0x7ffffffffffffff2;
            EACH('v') if (r->n[0] == e->kind && r->n[1] == e->id && r->n[2] == ids[i]) {
                out->type = r->n[3];
                out->status = r->n[4];
                out->ts = (now.tv_sec - r->n[5]) * 1000000 + now.tv_usec;
                if (out->type == 'i') out->value.i = atoll(r->text);
                else if (out->type == 'd') out->value.d = atof(r->text);
                else strcpy(out->value.s, r->text);
            }
        }
    return 0;
}

int dcgmGetValuesSince_v2(void *handle, uintptr_t g, uintptr_t f, int64_t since, int64_t *next,
                          int (*take)(uint, uint, V1 *, int, void *), void *data) {
    ENTER;
    for (Entity *e = group[g].members; e < group[g].members + group[g].count; e++)
        EACH('x') if (r->n[0] == e->kind && r->n[1] == e->id && r->n[3] >= since) {
            V1 value = {.field = 230, .type = 'i', .ts = r->n[3], .value.i = r->n[2]};
            if (watched[e->kind][e->id][230]) take(e->kind, e->id, &value, 1, data);
        }
    return 0;
}

int dcgmHealthCheck(void *handle, uintptr_t g, Health *health) {
    ENTER;
    EACH('h') {
        Incident *incident = &health->incidents[health->count++];
        *incident = (Incident){r->n[1], r->n[2], .entity = {1, r->n[0]}};
        strcpy(incident->message, r->text);
    }
    return 0;
}
