/* Quern's C interface: load a model, turn text into tokens and generate from them.
 *
 * Errors. A call that can fail returns a status, and quern_last_error() says why. No exception
 * leaves the library, and it never prints. What a failed call was to return is null or zero.
 *
 * Threads. Any thread may use a model at any time, and the streams of one model run together. One
 * thread at a time reads a stream; any may cancel it. Nothing may use a handle once its _free has
 * begun. Handles do not work in the child of a fork().
 *
 * Ownership. The library copies what it is given. Free a model or stream with its own _free, in any
 * order, and a returned array or string with quern_free(). What comes back as const is borrowed.
 *
 * Text is UTF-8. Structs only grow at their end, and the `size` of those that you pass in tells the
 * library which fields you know.
 */
#ifndef QUERN_QUERN_H
#define QUERN_QUERN_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef int32_t quern_token;
typedef struct quern_model quern_model;
typedef struct quern_stream quern_stream;

typedef enum quern_status {
  QUERN_OK = 0,
  QUERN_PENDING = 1, /* no error: the time ran out, so call again */
  QUERN_INVALID = 2, /* an argument was refused */
  QUERN_CLOSED = 3,  /* the model was closed or freed, or belongs to the parent process */
  QUERN_OUT_OF_MEMORY = 4,
  QUERN_FAILED = 5 /* a file, the network or the device */
} quern_status;

/* A timeout. The others are in milliseconds, and with 0 a call only looks. */
#define QUERN_FOREVER (-1)

/* Such as "0.1.0". */
const char* quern_version(void);

/* One line on this thread's last call that failed. It is valid until the next one fails. */
const char* quern_last_error(void);

/* This and the other _free functions do nothing with null. */
void quern_free(void* memory);

/* Models */

/* Zero or null is the default, so start from {.size = sizeof(quern_load_options)}. */
typedef struct quern_load_options {
  size_t size;
  const char* device;        /* "auto", "cpu", or one that `quern devices` lists */
  const char* type;          /* what a checkpoint is converted to: "q8_0" */
  const char* cache_type_k;  /* "f16" or "q8_0" */
  const char* cache_type_v;  /* the same */
  const char* chat_template; /* Jinja source in place of the model's own */
  int32_t threads;           /* one for each physical core */
  int32_t context;           /* the tokens of one sequence: the model's own */
  int32_t sequences;         /* that run at once, 64 if they fit; further streams wait */
  int32_t cache_tokens;      /* the size of the cache that they share */
  uint64_t memory;           /* the most bytes to take: what is available */
  uint64_t gpu_memory;       /* the same for the GPU */
} quern_load_options;

/* `name` is a GGUF file, a checkpoint's folder, or owner/repo[:QUANT] on the Hugging Face hub.
 * `options` may be null, here and below. */
quern_status quern_load(const char* name, const quern_load_options* options, quern_model** model);

/* The same in the background, for a caller that must stay responsive. To close the model ends its
 * loading, and other calls wait for it. The model must be freed even if it fails to load. */
quern_status quern_load_start(const char* name, const quern_load_options* options,
                              quern_model** model);
quern_status quern_load_wait(quern_model* model, int32_t timeout);

/* Unloads the model but keeps its handle valid, so that other threads may still be using it. Their
 * calls, and its unfinished streams, give QUERN_CLOSED. */
void quern_model_close(quern_model* model);
/* Closes it too. */
void quern_model_free(quern_model* model);

typedef struct quern_info {
  const char* architecture;
  const char* device;
  int32_t vocabulary;
  int32_t context;
  int32_t sequences;
} quern_info;

/* Borrowed until the model is freed. */
quern_status quern_model_info(quern_model* model, const quern_info** info);

/* Takes the lines that the user should read, such as that the context was cut to fit in memory or
 * that a template ignores the tools. Each ends in "\n", and the newest 256 are kept. It neither
 * waits for the loading nor minds a closed model. */
quern_status quern_model_notes(quern_model* model, char** lines);

/* Text */

/* Flags for quern_tokenize. */
#define QUERN_ADD_BOS 1U       /* if the model wants one */
#define QUERN_PARSE_SPECIAL 2U /* "<|im_end|>" is a control token; not for untrusted text */

quern_status quern_tokenize(quern_model* model, const char* text, size_t size, uint32_t flags,
                            quern_token** tokens, size_t* count);

/* Control tokens are spelled out. Returned text ends with a NUL that `size` does not count, and may
 * hold others. `size` may be null. */
quern_status quern_detokenize(quern_model* model, const quern_token* tokens, size_t count,
                              char** text, size_t* size);

/* The prompt that quern_chat_request would use. */
quern_status quern_template(quern_model* model, const char* request, char** text, size_t* size);

/* Generating */

#define QUERN_NO_LIMIT INT32_MAX
#define QUERN_RANDOM_SEED UINT64_MAX

typedef struct quern_options {
  size_t size;
  uint64_t seed;
  int32_t max_tokens;
  float temperature; /* 0 always takes the best token */
  int32_t top_k;     /* 0 keeps all */
  float top_p;
  float min_p;
  float repeat_penalty;
  float presence_penalty;
  float frequency_penalty;
  int32_t repeat_last_n; /* the tokens that penalties count */
  uint32_t stop_count;
  const char* const* stop; /* the content ends before the first of these */
  const char* json_schema; /* that the content follows, or null */
  const char* grammar;     /* the same in GBNF */
} quern_options;

/* Fills in the model's own sampling, a random seed and no limit. `size` is sizeof *options. */
quern_status quern_options_init(quern_model* model, quern_options* options, size_t size);

/* These four return at once with a stream, which runs whether or not it is read. */

/* Continues a prompt. */
quern_status quern_generate(quern_model* model, const quern_token* prompt, size_t count,
                            const quern_options* options, quern_stream** stream);

typedef struct quern_message {
  const char* role; /* "system", "user" or "assistant" */
  const char* content;
} quern_message;

/* Answers a conversation. Its text never becomes a control token, whatever it spells. */
quern_status quern_chat(quern_model* model, const quern_message* messages, size_t count,
                        const quern_options* options, quern_stream** stream);

/* The same for a JSON object as in a chat-completions request: "messages", "tools",
 * "chat_template_kwargs" and the like. What `options` has a field for is refused there. */
quern_status quern_chat_request(quern_model* model, const char* request,
                                const quern_options* options, quern_stream** stream);

/* Computes a row of logits for each of the tokens from position `first` on. */
quern_status quern_logits(quern_model* model, const quern_token* tokens, size_t count, size_t first,
                          quern_stream** stream);

typedef enum quern_finish {
  QUERN_FINISH_NONE = 0, /* it is still running */
  QUERN_FINISH_END = 1,  /* the model ended its answer */
  QUERN_FINISH_STOP = 2, /* at a stop string */
  QUERN_FINISH_MAX_TOKENS = 3,
  QUERN_FINISH_CONTEXT = 4, /* the context is full */
  QUERN_FINISH_CANCELLED = 5
} quern_finish;

typedef struct quern_call {
  const char* name;
  const char* arguments; /* a JSON object */
} quern_call;

/* Borrowed until the stream is next read, or freed. */
typedef struct quern_output {
  const char* content; /* whole characters, and a NUL */
  size_t content_size;
  const char* reasoning; /* of a chat model that thinks first */
  size_t reasoning_size;
  const quern_call* calls; /* of tools; one that was cut off is left out */
  size_t call_count;
  const quern_token* tokens; /* as they were sampled, an end token included */
  size_t token_count;
  const float* logits; /* rows as long as the vocabulary */
  size_t logit_rows;
  uint64_t seed;
  quern_finish finish;
  int32_t prompt_tokens;
  int32_t cached_tokens; /* of the prompt, which an earlier stream had read */
} quern_output;

/* Waits for a token or the finish, and gives what is new since it was last called. */
quern_status quern_stream_next(quern_stream* stream, int32_t timeout, const quern_output** output);

/* Waits for the finish, and gives everything. */
quern_status quern_stream_wait(quern_stream* stream, int32_t timeout, const quern_output** output);

/* What was generated so far can still be read. */
void quern_stream_cancel(quern_stream* stream);
/* Cancels it too. */
void quern_stream_free(quern_stream* stream);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
