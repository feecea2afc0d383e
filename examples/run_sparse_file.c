/* Runs a .sparse.onnx file that has one float input, on an input of ones, and prints its first output.

   It needs ONNX Runtime's C library, which conda-forge's package onnxruntime-cpp has:

       cc run_sparse_file.c -I INCLUDE_FOLDER -L LIBRARY_FOLDER -Wl,-rpath,LIBRARY_FOLDER \
         -lonnxruntime -o run_sparse_file
       ./run_sparse_file small.sparse.onnx ./libprunelab.so 1 3 224 224
*/

#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>

#define MOST_AXES 8

static const OrtApi *ort;

static void check(OrtStatus *status) {
  if (!status) return;
  fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
  exit(1);
}

static size_t count_values(const OrtValue *tensor) {
  OrtTensorTypeAndShapeInfo *shape;
  size_t count;
  check(ort->GetTensorTypeAndShape(tensor, &shape));
  check(ort->GetTensorShapeElementCount(shape, &count));
  ort->ReleaseTensorTypeAndShapeInfo(shape);
  return count;
}

int main(int n_arguments, char **arguments) {
  const int n_axes = n_arguments - 3;
  if (n_axes < 1 || n_axes > MOST_AXES) {
    fprintf(stderr, "Usage: %s FILE LIBRARY SIZE...\n", arguments[0]);
    return 2;
  }
  setenv("ORT_DISABLE_TELEMETRY", "1", 0);
  ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  OrtEnv *environment;
  OrtSessionOptions *options;
  OrtSession *session;
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "example", &environment));
  check(ort->CreateSessionOptions(&options));
  /* This line is all that a sparse file needs beyond an ordinary one. */
  check(ort->RegisterCustomOpsLibrary_V2(options, arguments[2]));
  check(ort->CreateSession(environment, arguments[1], options, &session));

  OrtAllocator *allocator;
  char *input_name, *output_name;
  check(ort->GetAllocatorWithDefaultOptions(&allocator));
  check(ort->SessionGetInputName(session, 0, allocator, &input_name));
  check(ort->SessionGetOutputName(session, 0, allocator, &output_name));

  int64_t sizes[MOST_AXES];
  for (int axis = 0; axis < n_axes; axis++) sizes[axis] = atoll(arguments[3 + axis]);
  OrtValue *input, *output = NULL;
  float *values;
  check(ort->CreateTensorAsOrtValue(allocator, sizes, n_axes, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &input));
  check(ort->GetTensorMutableData(input, (void **)&values));
  for (size_t n = 0, count = count_values(input); n < count; n++) values[n] = 1;

  check(ort->Run(session, NULL, (const char *const *)&input_name, (const OrtValue *const *)&input, 1,
                 (const char *const *)&output_name, 1, &output));
  check(ort->GetTensorMutableData(output, (void **)&values));
  for (size_t n = 0, count = count_values(output); n < count; n++) printf("%.9g\n", values[n]);

  ort->ReleaseValue(output);
  ort->ReleaseValue(input);
  check(ort->AllocatorFree(allocator, output_name));
  check(ort->AllocatorFree(allocator, input_name));
  ort->ReleaseSession(session);
  ort->ReleaseSessionOptions(options);
  ort->ReleaseEnv(environment);
  return 0;
}
