/* The little of ONNX Runtime's C interface that the operator needs, so that it builds without that
   project's headers. Its tables only ever grow at the end. A test compares every place and number
   with the real header, where that is installed. */

#include <stddef.h>
#include <stdint.h>

#define INTERFACE_VERSION 17

enum { FLOAT_TENSOR = 1, BYTE_TENSOR = 2 };
enum { FAILURE = 1, INVALID_ARGUMENT = 2 };
enum { REQUIRED = 0, VARIADIC = 2 };
enum { DEFAULT_MEMORY = 0, WARNING = 2 };

/* ONNX Runtime calls this OrtCustomOp. */
typedef struct Operator Operator;
struct Operator {
  uint32_t version;
  void *CreateKernel;
  const char *(*GetName)(const Operator *), *(*GetExecutionProviderType)(const Operator *);
  int (*GetInputType)(const Operator *, size_t);
  size_t (*GetInputTypeCount)(const Operator *);
  int (*GetOutputType)(const Operator *, size_t);
  size_t (*GetOutputTypeCount)(const Operator *);
  void *KernelCompute;
  void (*KernelDestroy)(void *kernel);
  int (*GetInputCharacteristic)(const Operator *, size_t), (*GetOutputCharacteristic)(const Operator *, size_t);
  int (*GetInputMemoryType)(const Operator *, size_t);
  int (*GetVariadicInputMinArity)(const Operator *), (*GetVariadicInputHomogeneity)(const Operator *);
  int (*GetVariadicOutputMinArity)(const Operator *), (*GetVariadicOutputHomogeneity)(const Operator *);
  void *(*CreateKernelV2)(const Operator *, const void *functions, const void *info, void **kernel);
  void *(*KernelComputeV2)(void *kernel, void *context);
  void *InferOutputShapeFn, *GetStartVersion, *GetEndVersion;
};

/* It calls this OrtApi. The arrays skip to the numbered places. */
typedef struct {
  void *(*CreateStatus)(int code, const char *message);
  void *before_26[25];
  void *(*CreateCustomOpDomain)(const char *name, void **domain);
  void *(*CustomOpDomain_Add)(void *domain, const Operator *added);
  void *(*AddCustomOpDomain)(void *options, void *domain);
  void *before_51[22];
  void *(*GetTensorMutableData)(void *value, void **values);
  void *before_60[8];
  void *(*GetTensorElementType)(const void *shape, int *type);
  void *(*GetDimensionsCount)(const void *shape, size_t *n_axes);
  void *(*GetDimensions)(const void *shape, int64_t *sizes, size_t n_axes);
  void *before_65[2];
  void *(*GetTensorTypeAndShape)(const void *value, void **shape);
  void *before_90[24];
  void *(*KernelContext_GetInput)(const void *context, size_t n, const void **value);
  void *(*KernelContext_GetOutput)(void *context, size_t n, const int64_t *sizes, size_t n_axes, void **value);
  void *before_93[1];
  void (*ReleaseStatus)(void *status);
  void *before_99[5];
  void (*ReleaseTensorTypeAndShapeInfo)(void *shape);
  void *before_230[130];
  void *(*KernelInfo_GetInputCount)(const void *info, size_t *count);
  void *(*KernelInfo_GetOutputCount)(const void *info, size_t *count);
  void *before_246[14];
  void *(*KernelContext_GetLogger)(const void *context, const void **logger);
  void *(*Logger_LogMessage)(const void *logger, int level, const char *text, const char *file, int line, const char *function);
  void *before_249[1];
  void *(*KernelInfoGetConstantInput_tensor)(const void *info, size_t n, int *is_constant, const void **value);
  void *before_274[24];
  void *(*KernelContext_ParallelFor)(const void *context, void (*function)(void *, size_t), size_t n_items, size_t n_batches, void *argument);
} Functions;

/* It calls this OrtApiBase. */
typedef struct {
  const Functions *(*GetApi)(uint32_t version);
} Entrance;
