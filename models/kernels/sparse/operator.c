/* The ONNX Runtime operator `prunelab.SparseLayers`.

   Its first input is a constant with the program's bytes, and the others are the program's inputs.
   Its first output is a report: 1 if 16 bits saturated and else 0, and then each step's seconds. */

#include <stdlib.h>

#include "onnx_runtime.h"
#include "program.h"

#define MOST_AXES 16

static const Functions *ort;

/* A session runs its nodes on the caller's thread, so this tells a caller about its own calls. */
static _Thread_local int n_saturated;
EXPORTED int prunelab_n_saturated(void) { return n_saturated; }

typedef struct {
  Program *program;
  Program *_Atomic in_float; /* It is loaded when 16 bits first saturate. */
} Node;

typedef struct {
  void *values;
  size_t n_axes;
  int64_t sizes[MOST_AXES], n_values;
} Tensor;

#define CANNOT_ASK "ONNX Runtime does not hand over a sparse layer's tensors."

/* ONNX Runtime's functions return NULL, or an error that has to be released. */
static int failed(void *status) {
  if (status) ort->ReleaseStatus(status);
  return status != NULL;
}

static const char *describe(const void *value, int expected_type, Tensor *tensor) {
  void *shape;
  int type = 0;
  if (!value || failed(ort->GetTensorTypeAndShape(value, &shape))) return CANNOT_ASK;
  const int is_read = !failed(ort->GetTensorElementType(shape, &type)) && !failed(ort->GetDimensionsCount(shape, &tensor->n_axes)) &&
                      tensor->n_axes <= MOST_AXES && !failed(ort->GetDimensions(shape, tensor->sizes, tensor->n_axes));
  ort->ReleaseTensorTypeAndShapeInfo(shape);
  if (!is_read || type != expected_type || failed(ort->GetTensorMutableData((void *)value, &tensor->values))) return CANNOT_ASK;
  tensor->n_values = 1;
  for (size_t axis = 0; axis < tensor->n_axes; axis++) tensor->n_values *= tensor->sizes[axis];
  return NULL;
}

static const char *read_input(void *context, size_t number, int type, Tensor *tensor) {
  const void *value;
  return failed(ort->KernelContext_GetInput(context, number, &value)) ? CANNOT_ASK : describe(value, type, tensor);
}

static float *make_output(void *context, size_t number, const int64_t *sizes, size_t n_axes) {
  void *value = NULL, *values = NULL;
  if (!failed(ort->KernelContext_GetOutput(context, number, sizes, n_axes, &value)) && value)
    failed(ort->GetTensorMutableData(value, &values));
  return values;
}

static void share(void *context, void (*function)(void *, size_t), size_t n_items, void *argument) {
  failed(ort->KernelContext_ParallelFor(context, function, n_items, 0, argument));
}

/* A linear layer's features come last. A convolution's channels follow the batch. */
static int channel_axis(const Program *program, const Tensor *tensor) {
  return program->n_axes ? 1 : (int)tensor->n_axes - 1;
}

static const char *connect_inputs(Call *call, void *context, Tensor *tensor) {
  const Program *program = call->program;
  for (int n = 0; n < program->n_inputs; n++) {
    const char *error = read_input(context, 1 + n, FLOAT_TENSOR, tensor);
    if (error) return error;
    const int axis = channel_axis(program, tensor);
    if (axis < 0 || (int)tensor->n_axes != axis + 1 + program->n_axes || tensor->sizes[axis] != program->values[n].is.n_channels)
      return "A sparse layer gets another number of axes or channels than it was made for.";
    int64_t n_images = 1;
    for (int a = 0; a < axis; a++) n_images *= tensor->sizes[a];
    if (n && n_images != call->n_images) return "The inputs of a sparse layer differ in their number of samples.";
    call->n_images = n_images, call->tensors[n] = tensor->values;
    call->places[n].sizes[0] = program->n_axes == 2 ? tensor->sizes[2] : 1;
    call->places[n].sizes[1] = program->n_axes ? tensor->sizes[axis + program->n_axes] : 1;
  }
  return NULL;
}

static const char *compute_with(Call *call, void *context) {
  const Program *program = call->program;
  call->places = allocate(&call->memory, (program->n_inputs + program->n_steps) * sizeof(Place));
  call->tensors = allocate(&call->memory, (program->n_inputs + program->n_outputs) * sizeof(float *));
  if (!call->places || !call->tensors) return "There is not enough memory.";
  Tensor shape;
  const char *error = connect_inputs(call, context, &shape) ?: plan_call(call);
  for (int n = 0; n < program->n_outputs && !error; n++) {
    const int axis = channel_axis(program, &shape), value = program->outputs[n];
    shape.sizes[axis] = program->values[value].is.n_channels;
    for (int a = 0; a < program->n_axes; a++) shape.sizes[2 + a] = call->places[value].sizes[2 - program->n_axes + a];
    call->tensors[program->n_inputs + n] = make_output(context, 1 + n, shape.sizes, shape.n_axes);
    if (call->n_images && !call->tensors[program->n_inputs + n]) error = CANNOT_ASK;
  }
  return error ?: run_call(call);
}

static const char *compute_once(Program *program, void *context, float *report) {
  Call call = {program, .seconds = report + 1, .share = share, .pool = context};
  const char *error = compute_with(&call, context);
  release(call.memory);
  report[0] += call.has_saturated;
  return error;
}

static const char *load_in_float(Node *node, void *context) {
  Tensor bytes;
  Program *loaded, *none = NULL;
  const char *error = read_input(context, 0, BYTE_TENSOR, &bytes) ?: load_program(bytes.values, bytes.n_values, 1, &loaded);
  if (error) return error;
  const void *logger;
  if (!atomic_compare_exchange_strong(&node->in_float, &none, loaded)) free_program(loaded);
  else if (!failed(ort->KernelContext_GetLogger(context, &logger)))
    failed(ort->Logger_LogMessage(logger, WARNING, "An input lies beyond the calibration of the 16-bit layers, or far "
                                  "below it. Such inputs are computed again in float, which is slower.", "prunelab", 0, "SparseLayers"));
  return NULL;
}

static void *compute(void *kernel, void *context) {
  Node *node = kernel;
  const int64_t n_reported = 1 + node->program->n_steps;
  float *report = make_output(context, 0, &n_reported, 1);
  if (!report) return ort->CreateStatus(FAILURE, CANNOT_ASK);
  for (int n = 0; n < n_reported; n++) report[n] = 0;
  const char *error = compute_once(node->program, context, report);
  if (!error && report[0] && !node->in_float) error = load_in_float(node, context);
  if (!error && report[0]) n_saturated++, error = compute_once(node->in_float, context, report);
  return error ? ort->CreateStatus(INVALID_ARGUMENT, error) : NULL;
}

static void destroy(void *kernel) {
  Node *node = kernel;
  if (!node) return;
  free_program(node->program);
  free_program(node->in_float);
  free(node);
}

static const char *load_node(Node *node, const void *info) {
  const void *value;
  int is_constant = 0;
  size_t n_inputs, n_outputs;
  Tensor bytes;
  if (failed(ort->KernelInfoGetConstantInput_tensor(info, 0, &is_constant, &value)) || !is_constant ||
      failed(ort->KernelInfo_GetInputCount(info, &n_inputs)) || failed(ort->KernelInfo_GetOutputCount(info, &n_outputs)))
    return CANNOT_ASK;
  const char *error = describe(value, BYTE_TENSOR, &bytes) ?: load_program(bytes.values, bytes.n_values, 0, &node->program);
  if (!error && (n_inputs != 1u + node->program->n_inputs || n_outputs != 1u + node->program->n_outputs))
    error = "A sparse layer of this file has been given other inputs or outputs. Export the model again.";
  return error;
}

static void *create(const Operator *operator, const void *functions, const void *info, void **kernel) {
  Node *node = calloc(1, sizeof(Node));
  const char *error = node ? load_node(node, info) : "There is not enough memory.";
  if (error) destroy(node);
  *kernel = error ? NULL : node;
  return error ? ort->CreateStatus(INVALID_ARGUMENT, error) : NULL;
}

static const char *name(const Operator *operator) { return "SparseLayers"; }
static const char *any_provider(const Operator *operator) { return NULL; }
static size_t two(const Operator *operator) { return 2; }
static int one(const Operator *operator) { return 1; }
static int input_type(const Operator *operator, size_t n) { return n ? FLOAT_TENSOR : BYTE_TENSOR; }
static int output_type(const Operator *operator, size_t n) { return FLOAT_TENSOR; }
static int count_kind(const Operator *operator, size_t n) { return n ? VARIADIC : REQUIRED; }
static int memory_kind(const Operator *operator, size_t n) { return DEFAULT_MEMORY; }

static const Operator sparse_layers = {
    INTERFACE_VERSION, .GetName = name, .GetExecutionProviderType = any_provider,
    .GetInputType = input_type, .GetInputTypeCount = two, .GetInputCharacteristic = count_kind,
    .GetOutputType = output_type, .GetOutputTypeCount = two, .GetOutputCharacteristic = count_kind,
    .GetInputMemoryType = memory_kind, .GetVariadicInputMinArity = one, .GetVariadicInputHomogeneity = one,
    .GetVariadicOutputMinArity = one, .GetVariadicOutputHomogeneity = one,
    .CreateKernelV2 = create, .KernelComputeV2 = compute, .KernelDestroy = destroy,
};

/* A domain has to outlive every session that uses it, so it is never released. */
EXPORTED void *RegisterCustomOps(void *options, const Entrance *entrance) {
  if (!(ort = entrance->GetApi(INTERFACE_VERSION)))
    return entrance->GetApi(1)->CreateStatus(FAILURE, "The sparse layers need ONNX Runtime 1.17 or later.");
  void *domain;
  return ort->CreateCustomOpDomain("prunelab", &domain) ?: ort->CustomOpDomain_Add(domain, &sparse_layers)
                                                        ?: ort->AddCustomOpDomain(options, domain);
}
