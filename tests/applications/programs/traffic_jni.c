/* The native methods of Traffic.java. */
#include <jni.h>

#include "traffic.h"

JNIEXPORT void Java_Traffic_open(JNIEnv *env, jclass class, jobject source, jobject target)
{
    traffic_open((*env)->GetDirectBufferAddress(env, source),
                 (*env)->GetDirectBufferAddress(env, target),
                 (size_t)(*env)->GetDirectBufferCapacity(env, source));
}

JNIEXPORT void Java_Traffic_start(JNIEnv *env, jclass class)
{
    traffic_start();
}

JNIEXPORT void Java_Traffic_finish(JNIEnv *env, jclass class)
{
    traffic_finish();
}

JNIEXPORT jboolean Java_Traffic_survivesLostMemory(JNIEnv *env, jclass class)
{
    return traffic_survives_lost_memory();
}
