/* A stand-in for CANN's runtime, after the public ACL prototypes. Device memory is host memory, and kernels are
 * counted, not run. build.py appends an entry point for each operator and a no-op for every other symbol. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { OK = 0, BAD_ARGUMENT = 100000, NO_CONTEXT = 107002, STREAM_CAPTURED = 107027, COPY_IN_CAPTURE = 107030,
       OUT_OF_MEMORY = 207001 };
enum { HOST_TO_HOST, HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE };
enum { PAGE = 4096 };

/* ---- Counters. build.py defines their indices. Every process of a run maps the same file, so the totals survive
 * however a process ends. */

static int64_t *counters;
static bool attached;
static __thread const char *last_error = "";
static __thread struct { int64_t launches, syncs, logged; } mine; /* this thread's share, and the words in its log */

void *standin_mine(void) { return &mine; }

static int fail(int code, const char *message) { last_error = message; return code; }
static void add(int counter, int64_t n) { __atomic_add_fetch(&counters[counter], n, __ATOMIC_RELAXED); }

__attribute__((constructor)) static void map_counters(void) {
    static int64_t unshared[COUNTERS];
    const char *folder = getenv("NPU_TTS_DRY_RUN");
    char path[4096];
    snprintf(path, sizeof path, "%s/counters", folder ? folder : "");
    int file = folder ? open(path, O_RDWR) : -1;
    counters = mmap(NULL, sizeof unshared, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (counters == MAP_FAILED) counters = unshared;
    if (file >= 0) close(file);
}

void standin_add_time(int64_t low, int64_t mid, int64_t high) {
    add(TIMES, low);
    add(TIMES + 1, mid);
    add(TIMES + 2, high);
}

/* ---- The log, from which clock.py takes each thread's kernels, copies and waits. launch_log.py gives its format. */

enum { LOG_WAIT = -1, LOG_TRANSFER = -2, LOG_COPY = -3 };
static bool keeps_log, timing_only;
static __thread int64_t *log_words, log_room, unpaid_ns;

void standin_keep_log(void) { keeps_log = true; }
void standin_skip_values(void) { timing_only = true; }

/* This thread's CPU time, without what the stand-in spent on the work of a card. */
int64_t standin_host_ns(void) {
    struct timespec now = {0, 0};
    if (timing_only) clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec - unpaid_ns;
}

int64_t *standin_log(void) { return log_words; }

static void log_word(int64_t word) {
    if (!keeps_log) return;
    if (mine.logged == log_room) log_words = realloc(log_words, (log_room = 2 * log_room + 512) * sizeof word);
    log_words[mine.logged++] = word;
}

static void log_entry(int64_t what, int64_t number, int64_t words) {
    log_word(words);
    log_word(standin_host_ns());
    log_word(number);
    log_word(what);
}

/* ---- Graphs and launches. A graph is the counts that its replay adds. */

typedef struct { int64_t counts[COUNTERS]; } Graph;

static void *captured_stream;
static Graph *open_graph;
static __thread bool capturing, updating, just_waited;

/* Work for the device: done now, or at each replay. An update only changes work that a graph already holds. */
void standin_device_work(int counter) {
    if (capturing) open_graph->counts[counter]++;
    else if (!updating) add(counter, 1);
}

static void issue(void) { add(HOST_LAUNCHES, 1); mine.launches++; just_waited = false; }

int standin_launch(int kernel) {
    issue();
    standin_device_work(DEVICE_KERNELS);
    standin_device_work(kernel);
    return OK;
}

static int graphs_held, capture_error;

int standin_graphs_held(void) { return graphs_held; }
void standin_fail_capture(int code) { capture_error = code; }

int aclmdlRICaptureBegin(void *stream, int mode) {
    if (capture_error) return fail(capture_error, "dry run: an injected fault: the capture is refused");
    graphs_held++;
    captured_stream = stream;
    open_graph = calloc(1, sizeof(Graph));
    capturing = true;
    return OK;
}

int aclmdlRICaptureGetInfo(void *stream, int *active, void **graph) {
    *active = stream && stream == captured_stream;
    if (graph) *graph = *active ? open_graph : NULL;
    return OK;
}

int aclmdlRICaptureEnd(void *stream, void **graph) {
    *graph = open_graph;
    captured_stream = NULL;
    capturing = false;
    add(GRAPHS, 1);
    return OK;
}

int aclmdlRIExecuteAsync(Graph *graph, void *stream) {
    if (capturing) return fail(STREAM_CAPTURED, "dry run: a graph cannot be replayed during a capture");
    issue();
    add(REPLAYS, 1);
    for (int i = 0; i < COUNTERS; i++)
        if (graph->counts[i]) add(i, graph->counts[i]);
    return OK;
}

int aclmdlRIGetId(void *graph, uint32_t *id) { *id = (uintptr_t)graph; return OK; }
int aclmdlRIDestroy(void *graph) { free(graph); graphs_held--; return OK; }
int aclmdlRICaptureTaskUpdateBegin(void) { updating = true; return OK; }
int aclmdlRICaptureTaskUpdateEnd(void) { updating = false; return OK; }

/* ---- The interface to dispatch.py. Between enter and leave an operator's results come from the CPU, so nothing here may
 * write device memory; leave tells what the operator did. */

enum { WAITED = 1, DOWNLOADED = 2, ROUND_TRIP = 4, LEGACY = 8, SIZED = 16, AFTER_UNSEEN = 32, REFUSED = 64 };
static __thread bool entered, cpu_computes, unseen_launch;
enum { MOST_MASKS = 64 };
static __thread int seen, answers_held, answers_given;
static __thread int64_t answers[MOST_MASKS];

/* Dtypes, a bit for each aclDataType: those that each kernel refuses, which limits.py fills in, and those of the
 * tensors that were made for the next launch. */
uint64_t standin_refuses[COUNTERS];
static __thread uint64_t dtypes, refused_dtypes;
static __thread int refused_kernel;

int standin_refusal(uint64_t *given) { *given = refused_dtypes; return refused_kernel; }

void standin_attach(void) { attached = true; }
void standin_count(int counter) { add(counter, 1); }

void standin_enter(bool values_follow) {
    seen = unseen_launch ? AFTER_UNSEEN : 0;
    entered = true;
    cpu_computes = values_follow;
    unseen_launch = false;
    dtypes = 0;
}

int standin_leave(void) { entered = cpu_computes = false; answers_held = answers_given = 0; return seen; }

/* The tensors of the next launch. torch-npu makes them in any order, and the call that asks for the size of the
 * workspace then gets them in the operator's own order. */

typedef struct { int64_t dtype, format, address; uint64_t rank; int64_t sizes[]; } Shape; /* strides follow sizes */
enum { MOST_MADE = 256, MOST_ARGUMENTS = 64 };
static __thread struct { void *pointer; bool is_list; } made[MOST_MADE];
static __thread Shape *operands[MOST_MADE];
static __thread int made_count, operand_count;

static void remember(void *pointer, bool is_list) {
    if (made_count == MOST_MADE) return;
    made[made_count].pointer = pointer;
    made[made_count++].is_list = is_list;
}

static void take_argument(void *pointer) {
    for (int i = 0; pointer && i < made_count; i++) {
        if (made[i].pointer != pointer) continue;
        made[i].pointer = NULL;
        if (!made[i].is_list) operands[operand_count++] = pointer;
        else for (Shape **each = pointer; *each; each++) take_argument(*each);
    }
}

/* Every GetWorkspaceSize is this function. It reads words past its real arguments, and those match no new tensor. */
static int take_arguments(void *first, ...) {
    va_list rest;
    va_start(rest, first);
    operand_count = 0;
    take_argument(first);
    for (int i = 1; i < MOST_ARGUMENTS; i++) take_argument(va_arg(rest, void *));
    va_end(rest);
    made_count = 0;
    return OK;
}

static int64_t elements(const Shape *shape) {
    int64_t count = 1;
    for (uint64_t i = 0; i < shape->rank; i++) count *= shape->sizes[i];
    return count;
}

static void log_launch(int kernel) {
    int64_t words = 0;
    for (int i = 0; i < operand_count; i++) words += 3 + 2 * operands[i]->rank;
    int weight = operand_count > 3 && elements(operands[2]) > elements(operands[1]) ? 2 : 1; /* addmm has it third */
    log_entry(kernel, weight < operand_count ? operands[weight]->address : 0, words);
    for (int i = 0; i < operand_count; i++) {
        log_word(operands[i]->dtype);
        log_word(operands[i]->format);
        log_word(operands[i]->rank);
        for (uint64_t j = 0; j < 2 * operands[i]->rank; j++) log_word(operands[i]->sizes[j]);
    }
}

/* Outside enter and leave, nothing computes a kernel's result. The next operator reports that. */
static int launch_for_torch_npu(int kernel) {
    unseen_launch |= !entered;
    if (dtypes & standin_refuses[kernel] && !(seen & REFUSED)) {
        seen |= REFUSED;
        refused_kernel = kernel;
        refused_dtypes = dtypes;
    }
    if (!updating) log_launch(kernel);
    dtypes = operand_count = 0;
    return standin_launch(kernel);
}

int aclopCompileAndExecute(void) { seen |= LEGACY; return launch_for_torch_npu(LEGACY_KERNEL); }
int aclopCompileAndExecuteV2(void) { return aclopCompileAndExecute(); }

/* After a kernel such as nonzero, torch-npu asks how much of the result it filled. The answer is all of it, unless
 * dispatch.py has given the last dimension of each such result. */

void *_Znam(size_t size); /* C++'s new[], because torch-npu frees the answer with delete[] */

void standin_expect(int64_t size) { if (answers_held < MOST_MASKS) answers[answers_held++] = size; }

Shape *aclCreateTensor(const int64_t *sizes, uint64_t rank, unsigned dtype, const int64_t *strides, int64_t offset,
                       int format, const int64_t *storage, uint64_t storage_rank, void *data) {
    if (dtype < 64) dtypes |= 1ull << dtype;
    Shape *shape = calloc(1, sizeof(Shape) + 2 * rank * sizeof *sizes);
    *shape = (Shape){dtype, format, (int64_t)data + offset, rank};
    if (rank) memcpy(shape->sizes, sizes, rank * sizeof *sizes);
    if (rank && strides) memcpy(shape->sizes + rank, strides, rank * sizeof *sizes);
    remember(shape, false);
    return shape;
}

int aclDestroyTensor(Shape *shape) { made_count = operand_count = 0; free(shape); return OK; }

int aclGetViewShape(const Shape *shape, int64_t **sizes, uint64_t *rank) {
    *rank = shape->rank;
    *sizes = memcpy(_Znam(*rank * sizeof **sizes), shape->sizes, *rank * sizeof **sizes);
    if (answers_given < answers_held && *rank) (*sizes)[*rank - 1] = answers[answers_given++];
    seen |= SIZED;
    return OK;
}

/* A list owns its tensors. */
Shape **aclCreateTensorList(Shape **tensors, uint64_t count) {
    Shape **list = calloc(count + 1, sizeof *list), **end = list;
    for (uint64_t i = 0; i < count; i++)
        if (tensors[i]) *end++ = tensors[i];
    remember(list, true);
    return list;
}

int aclDestroyTensorList(Shape **list) {
    made_count = operand_count = 0;
    for (Shape **each = list; each && *each; each++) free(*each);
    free(list);
    return OK;
}

/* ---- Waits. Work is done as it is issued, so they only count, and fail in a capture as CANN's do. */

static int wait_for(void *stream, int code) {
    if (!just_waited || stream) {
        add(SYNCS, 1);
        mine.syncs++;
        log_entry(LOG_WAIT, 0, 0);
    }
    just_waited = stream != NULL;
    seen |= WAITED;
    bool refused = stream ? stream == captured_stream : capturing;
    return refused ? fail(code, "dry run: a blocking call is not allowed during graph capture") : OK;
}

int aclrtSynchronizeStream(void *stream) { return wait_for(stream, STREAM_CAPTURED); }
int aclrtSynchronizeStreamWithTimeout(void *stream) { return aclrtSynchronizeStream(stream); }
int aclrtSynchronizeDevice(void) { just_waited = false; return wait_for(NULL, STREAM_CAPTURED); }
int aclrtSynchronizeDeviceWithTimeout(void) { return aclrtSynchronizeDevice(); }
int aclrtSynchronizeEvent(void) { return aclrtSynchronizeDevice(); }
int aclrtQueryEventStatus(void *event, int *complete) { *complete = 1; return OK; }
int aclrtQueryEventWaitStatus(void *event, int *waiting) { *waiting = 0; return OK; }
int aclrtStreamQuery(void *stream, int *busy) { *busy = 0; return OK; }
int aclrtEventElapsedTime(float *milliseconds) { *milliseconds = 0; return OK; } /* clock.py gives the time */

/* ---- Memory. Each block starts with a page that holds its size. Pages cost nothing until they are written. */

static size_t device_bytes;
static size_t capacity(void) { return (size_t)atoi(getenv("NPU_TTS_DRY_RUN_GIB")) << 30; }

int aclrtMallocHost(void **pointer, size_t size) {
    char *block = mmap(NULL, size + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (block == MAP_FAILED) return OUT_OF_MEMORY;
    *(size_t *)block = size;
    *pointer = block + PAGE;
    return OK;
}

static size_t size_of(void *pointer) { return *(size_t *)((char *)pointer - PAGE); }
int aclrtFreeHost(void *pointer) { return munmap((char *)pointer - PAGE, size_of(pointer) + PAGE); }

int aclrtMalloc(void **pointer, size_t size) {
    if (device_bytes + size > capacity() || aclrtMallocHost(pointer, size)) return OUT_OF_MEMORY;
    __atomic_add_fetch(&device_bytes, size, __ATOMIC_RELAXED);
    return OK;
}

int aclrtMallocAlign32(void **pointer, size_t size) { return aclrtMalloc(pointer, size); }

int aclrtFree(void *pointer) {
    __atomic_sub_fetch(&device_bytes, size_of(pointer), __ATOMIC_RELAXED);
    return aclrtFreeHost(pointer);
}

int aclrtGetMemInfo(int kind, size_t *available, size_t *total) {
    *total = capacity();
    *available = *total - device_bytes;
    return OK;
}

int aclrtMemcpyAsync(void *to, size_t room, const void *from, size_t size, int direction) {
    issue();
    if (direction == HOST_TO_DEVICE && (seen & DOWNLOADED)) seen |= ROUND_TRIP;
    if (direction == DEVICE_TO_HOST) seen |= DOWNLOADED;
    bool to_host = direction == DEVICE_TO_HOST || direction == HOST_TO_HOST;
    if (direction != HOST_TO_HOST) log_entry(direction == DEVICE_TO_DEVICE ? LOG_COPY : LOG_TRANSFER, size, 0);
    if (capturing) return OK;
    if (timing_only && direction == DEVICE_TO_HOST) { /* no value was computed, so all are zero */
        int64_t before = standin_host_ns();
        memset(to, 0, size);
        unpaid_ns += standin_host_ns() - before;
    } else if (to_host || !(cpu_computes || timing_only)) {
        memmove(to, from, size);
    }
    return OK;
}

/* torch-npu waits for the stream just before a blocking copy. The pair counts as one sync. */
int aclrtMemcpy(void *to, size_t room, const void *from, size_t size, int direction) {
    int status = wait_for(NULL, COPY_IN_CAPTURE);
    return status ? status : aclrtMemcpyAsync(to, room, from, size, direction);
}

int aclrtMemset(void *to, size_t room, int value, size_t size) {
    issue();
    log_entry(LOG_COPY, size / 2, 0);
    if (!capturing && !cpu_computes && !timing_only) memset(to, value, size);
    return OK;
}

int aclrtMemsetAsync(void *to, size_t room, int value, size_t size) { return aclrtMemset(to, room, value, size); }

/* Fills with zeros by handing whole pages back, so that a large KV cache takes no memory until it is used. */
void standin_zero(char *start, size_t size) {
    size_t head = -(uintptr_t)start % PAGE, tail = (uintptr_t)(start + size) % PAGE;
    if (size < 2 * PAGE || madvise(start + head, size - head - tail, MADV_DONTNEED)) {
        memset(start, 0, size);
        return;
    }
    memset(start, 0, head);
    memset(start + size - tail, 0, tail);
}

/* ---- One device, and what it says about itself. */

static bool device_set;

int aclInit(void) {
    if (attached) return OK;
    const char *message = "dry run: this Python did not load npu-tts, so tensors would hold garbage. Use Python 3.10 "
                          "or later, add to PYTHONPATH without replacing it, and do not pass -E, -I or -S. "
                          "If it has an older npu-tts, upgrade or remove that.";
    fprintf(stderr, "%s\n", message);
    return fail(BAD_ARGUMENT, message);
}

const char *aclGetRecentErrMsg(void) { return last_error; }
const char *aclrtGetSocName(void) { return getenv("NPU_TTS_DRY_RUN_SOC"); }
int aclrtGetDeviceCount(uint32_t *count) { *count = 1; return OK; }
int aclrtSetDevice(int device) { device_set = true; return OK; }
int aclrtGetDevice(int *device) { *device = 0; return device_set ? OK : NO_CONTEXT; }
int aclrtGetCurrentContext(void **context) { *context = &device_set; return device_set ? OK : NO_CONTEXT; }
int aclrtGetSysParamOpt(int option, int64_t *value) { *value = 0; return OK; }
int aclsysGetCANNVersion(int package, char *version) { strcpy(version, "9.1.0"); return OK; }
int aclsysGetVersionStr(char *package, char *version) { return aclsysGetCANNVersion(0, version); }
size_t aclGetCompileoptSize(int option) { return sizeof "disable"; }
int aclGetCompileopt(int option, char *value, size_t room) { strcpy(value, "disable"); return OK; }

int aclrtGetPrimaryCtxState(int device, uint32_t *flags, int *active) {
    if (flags) *flags = 0;
    *active = device_set;
    return OK;
}

int aclGetDeviceCapability(uint32_t device, int kind, int64_t *value) {
    static const int64_t cube_cores_vector_cores_l2_bytes[] = {20, 40, 192 << 20};
    *value = cube_cores_vector_cores_l2_bytes[kind % 3];
    return OK;
}

/* ---- Handles. They only need to be unique. */

static void *new_handle(void) {
    static uintptr_t last = PAGE;
    return (void *)__atomic_add_fetch(&last, 16, __ATOMIC_RELAXED);
}

int aclrtCreateStream(void **stream) { *stream = new_handle(); return OK; }
int aclrtCreateStreamWithConfig(void **stream) { return aclrtCreateStream(stream); }
int aclrtCreateEventWithFlag(void **event) { *event = new_handle(); return OK; }
int aclrtCreateEventExWithFlag(void **event) { return aclrtCreateEventWithFlag(event); }
int aclmdlRICaptureTaskGrpEnd(void *stream, void **group) { *group = new_handle(); return OK; }
